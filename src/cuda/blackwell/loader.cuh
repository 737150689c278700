// The warps that fill the ring of stages. One copies the codes of every stage, and the others take turns at the scales.
#pragma once

#include "cuda/blackwell/instructions.cuh"
#include "cuda/blackwell/tiles.cuh"

namespace blockscale::cuda::blackwell {

using Stages = RingOf<isa::Barriers>;

inline constexpr int kFillingWarps = 2;  ///< Of one stage.
inline constexpr std::uint32_t kUnitScales = 0x7F7F7F7F;

__device__ __forceinline__ void load_codes(const Params& params, Stages ring) {
  for_each_tile(params, [&](const Tile& tile) BLOCKSCALE_INLINE_LAMBDA {
    const GroupParams& group = params.groups[tile.group];
    const Tiling& tiling = params.plan.tilings[tile.group];
    const Matrix& b = group.product.b;
    // A barrier counts packed bytes, also where TMA pads them.
    const int bytes = (tiling.tokens * group.product.a.bits + kTileRows * b.bits) * (plan::kStageK / 8);
    const int a_expert = params.experts.a.codes == 0 ? 0 : tile.expert;
    const int b_expert = params.experts.b.codes == 0 ? 0 : tile.expert;
    for (int stage = tile.first_stage; stage < tile.end_stage; ++stage) {
      const int column = stage * row_bytes_of(params.mma);
      const int3 weights = b.tiled ? int3{0, tile.weights.first * tiling.stages + stage * kTileRows, b_expert}
                                   : int3{column, tile.weights.first, b_expert};
      ring.wait_released();
      isa::arrive_expecting(ring.filled(), bytes);
      isa::copy_box(ring.slot(), group.weights, weights, ring.filled());
      isa::copy_box(ring.slot() + params.plan.slot.tokens_at, group.tokens, {column, tile.tokens.first, a_expert},
                    ring.filled());
      ring.advance();
    }
  });
}

/// Brings an operand's scales for a tile into atoms. Those that lie so in memory are copied in bulk. Otherwise a lane
/// reads those of the four rows that share its 16 bytes, with zeros past K, where padding may hold NaN.
template <int Atoms>
class ScaleLoader {
 public:
  __device__ __forceinline__ ScaleLoader(const Matrix& x, Rows rows, Mma mma)
      : step_(x.interleaved ? Interleaved::kAtomBytes : 4),
        row_bytes_(x.kind == Kind::fp8_block ? 4 * plan::stage_count(x.cols) : x.cols / (32 / Atoms)),
        unit_(mma == Mma::fp8_blocks ? bits_as<std::uint32_t>(1.0F) : kUnitScales),
        has_scales_(x.kind != Kind::fp8),
        has_words_(rows_aligned(x.scales, x.interleaved ? 0 : x.scale_stride, 4)),
        has_atoms_(has_scales_ && x.interleaved && rows.first % Interleaved::kRows == 0 && is_aligned(x.scales, 16)) {
    if (!has_scales_) return;
    if (has_atoms_) atoms_ = x.scale_at(rows.first, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rows_[i] = x.scale_at(rows.first + min(static_cast<int>(threadIdx.x % 32) + 32 * i, rows.count - 1), 0);
    }
  }

  [[nodiscard]] __device__ int bulk_bytes(int stage) const {
    return has_atoms_ && is_whole(stage) ? Atoms * Interleaved::kAtomBytes : 0;
  }

  /// Into registers, so that it need not wait for a slot.
  __device__ __forceinline__ void read(int stage) {
    if (!has_scales_) {
      read_each(stage, [&](const std::uint8_t* /*at*/, int /*left*/) { return unit_; });
    } else if (has_words_ && is_whole(stage)) {
      if (has_atoms_) return;
      read_each(stage,
                [](const std::uint8_t* at, int /*left*/) { return *reinterpret_cast<const std::uint32_t*>(at); });
    } else {
      read_each(stage, [](const std::uint8_t* at, int left) {
        std::uint32_t word = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) word |= i < left ? std::uint32_t{at[i]} << 8 * i : 0;
        return word;
      });
    }
  }

  __device__ __forceinline__ void write(int stage, ptx::Shared to) const {
    if (bulk_bytes(stage) != 0) return;
#pragma unroll
    for (int atom = 0; atom < Atoms; ++atom) {
      isa::store_words(to + atom * Interleaved::kAtomBytes + threadIdx.x % 32 * 16, bits_as<uint4>(words_[atom]));
    }
    ptx::fence_async_proxy();
  }

  __device__ __forceinline__ void copy(int stage, ptx::Shared to, ptx::Shared barrier) const {
    const int bytes = bulk_bytes(stage);
    if (bytes != 0) isa::copy_bytes(to, atoms_ + std::int64_t{stage} * bytes, bytes, barrier);
  }

 private:
  [[nodiscard]] __device__ bool is_whole(int stage) const { return 4 * Atoms * (stage + 1) <= row_bytes_; }

  /// `word` is given where a row's four bytes start, and how many of its scales are left from there.
  template <class Word>
  __device__ __forceinline__ void read_each(int stage, Word word) {
#pragma unroll
    for (int i = 0; i < 4 * Atoms; ++i) {
      const int atom = Atoms * stage + i / 4;
      words_[i / 4][i % 4] = word(rows_[i % 4] + std::int64_t{atom} * step_, row_bytes_ - 4 * atom);
    }
  }

  int step_;  ///< From a row's four bytes to its next four.
  int row_bytes_;
  std::uint32_t unit_;
  bool has_scales_;
  bool has_words_;
  bool has_atoms_;
  const std::uint8_t* atoms_ = nullptr;
  std::array<const std::uint8_t*, 4> rows_ = {};
  std::array<std::array<std::uint32_t, 4>, Atoms> words_ = {};
};

/// The warp first lets `turn` stages pass. It may skip a slot's phases because no ring is shorter than a round of
/// turns.
template <int Atoms>
__device__ __forceinline__ void load_scales(const Params& params, Stages ring, int turn) {
  const Slot& slot = params.plan.slot;
  for_each_tile(params, [&](const Tile& tile) BLOCKSCALE_INLINE_LAMBDA {
    const Product& product = params.groups[tile.group].product;
    ScaleLoader<Atoms> weights(part_of(product.b, params.experts.b, tile.expert), tile.weights, params.mma);
    ScaleLoader<Atoms> tokens(part_of(product.a, params.experts.a, tile.expert), tile.tokens, params.mma);
    for (int stage = tile.first_stage; stage < tile.end_stage; ++stage, ring.advance()) {
      if (turn-- != 0) continue;
      turn = kScaleWarps - 1;
      weights.read(stage);
      tokens.read(stage);
      ring.wait_released();
      weights.write(stage, ring.slot() + slot.weight_scales_at);
      tokens.write(stage, ring.slot() + slot.token_scales_at);
      isa::arrive_expecting(ring.filled(), weights.bulk_bytes(stage) + tokens.bulk_bytes(stage));
      weights.copy(stage, ring.slot() + slot.weight_scales_at, ring.filled());
      tokens.copy(stage, ring.slot() + slot.token_scales_at, ring.filled());
    }
  });
}

/// `loader` counts from the first of these warps.
__device__ __forceinline__ void load(const Params& params, const Stages& ring, int loader) {
  if (loader == 0) {
    load_codes(params, ring);
  } else if (atoms_of(params.mma) == 2) {
    load_scales<2>(params, ring, loader - 1);
  } else {
    load_scales<1>(params, ring, loader - 1);
  }
}

}  // namespace blockscale::cuda::blackwell
