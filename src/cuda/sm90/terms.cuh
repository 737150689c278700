// The epilogue's inputs, brought near before a tile's sums are made.
#pragma once

#include "cuda/sm90/sums.cuh"
#include "cuda/sm90/tile.cuh"

namespace blockscale::cuda::sm90 {

/// What the epilogue needs for a thread's two weight rows: their operand's global scales, the other's first, alpha and
/// the bias. They are loaded before the sums are made and first used after, which hides the wait. Four lanes have the
/// same rows, so each holds only a share.
class HeldTerms {
 public:
  __device__ HeldTerms(const Tile& tile, unsigned thread, bool exchanged) {
    const Epilogue& epilogue = tile.group.product.epilogue;
    const EpilogueSteps& steps = tile.params.experts.epilogue;
    int row = static_cast<int>(exchanged ? natural_row(thread, thread % 2) : OwnedRows(thread).row(thread % 2));
    row = tile.weights.first + min(row, tile.weights.count - 1);
    if (!exchanged) row = epilogue.gate.row_of_b(row);
    // Each lane picks its own place in the arguments, which takes no branch.
    const bool is_own = thread % 4 < 2;
    const bool is_alpha = thread % 4 == 2;
    const Values& factors = is_alpha ? epilogue.alpha : is_own == exchanged ? epilogue.a_scale : epilogue.b_scale;
    const std::int64_t& step = is_alpha ? steps.alpha : is_own == exchanged ? steps.a_scale : steps.b_scale;
    const float* from = static_cast<const float*>(factors.data) + (is_own ? row : 0) * factors.stride;
    advance_bytes(from, tile.expert * step);
    tile.wait_for_inputs();
    factor_ = factors.data == nullptr ? factors.constant : *from;
    if (!exchanged && !tile.group.bare) bias_ = bits(tile.epilogue().bias, row);
  }

  [[nodiscard]] __device__ float own_scale(int row) const { return from_lane(factor_, row); }
  [[nodiscard]] __device__ float alpha() const { return from_lane(factor_, 2); }
  [[nodiscard]] __device__ float first_other_scale() const { return from_lane(factor_, 3); }

  [[nodiscard]] __device__ float bias(int row, const Values& values) const {
    return from_lane(values.dtype == DType::float32 ? bits_as<float>(bias_) : values.widen(bias_), row);
  }

 private:
  /// Widening would wait for the load.
  __device__ static std::uint32_t bits(const Values& values, int index) {
    if (values.data == nullptr) return bits_as<std::uint32_t>(values.constant);
    return values.dtype == DType::float32 ? values.item<std::uint32_t>(index) : values.item<std::uint16_t>(index);
  }

  __device__ static float from_lane(float value, int lane) { return __shfl_sync(~0U, value, lane, 4); }

  float factor_;
  std::uint32_t bias_ = bits_as<std::uint32_t>(-0.0F);
};

/// The two terms of each of a tile's tokens, in shared memory unless they are uniform: its RowTerms, or where a and b
/// are exchanged, its ColumnTerms.
class TokenTerms {
 public:
  __device__ explicit TokenTerms(const Tile& tile)
      : place_(ptx::shared_address(shared_at<float>(kTermPlace))), uniform_(tile.group.uniform) {}

  /// All multipliers call it, after HeldTerms has waited for the inputs.
  __device__ __forceinline__ void stage(const Tile& tile, unsigned thread, bool exchanged) const {
    static_assert(kMultipliers == kMaxTokens);
    if (uniform_) return;
    const Epilogue epilogue = tile.epilogue();
    const int token = tile.tokens.first + min(static_cast<int>(thread), tile.tokens.count - 1);
    const uint2 terms = exchanged ? bits_as<uint2>(epilogue.column(token)) : bits_as<uint2>(epilogue.row(token));
    ptx::sync_threads<kMultipliers>();  // until the tile before this one is stored
    ptx::store_shared<4>(place_ + thread * sizeof(terms), terms.x);
    ptx::store_shared<4>(place_ + thread * sizeof(terms) + 4, terms.y);
    ptx::sync_threads<kMultipliers>();
  }

  /// Those of an even token and the next, if they are not uniform.
  template <class Terms>
  [[nodiscard]] __device__ __forceinline__ std::array<Terms, 2> of(int token) const {
    return bits_as<std::array<Terms, 2>>(ptx::load_shared_16(place_ + token * sizeof(Terms)));
  }

  /// If they are uniform, it leaves `terms` as it is.
  template <class Terms>
  __device__ __forceinline__ void read(int token, std::array<Terms, 2>& terms) const {
    if (!uniform_) terms = of<Terms>(token);
  }

 private:
  ptx::Shared place_;
  bool uniform_;
};

}  // namespace blockscale::cuda::sm90
