// Scales a tile's sums, rounds them and stores them.
#pragma once

#include "cuda/common/decoders.cuh"
#include "cuda/sm90/sums.cuh"
#include "cuda/sm90/tile.cuh"
#include "format/item.hpp"

namespace blockscale::cuda::sm90 {

/// The terms of a thread's two columns. They are loaded before the sums are made and first used after, which hides
/// the wait. Four lanes have the same columns, so each holds only a share.
class HeldTerms {
 public:
  __device__ HeldTerms(const Tile& tile, unsigned thread) {
    const Epilogue& epilogue = tile.group.product.epilogue;
    const int n = tile.weights.first + min(static_cast<int>(OwnedRows(thread).row(thread % 2)), tile.weights.count - 1);
    factor_ = thread % 4 < 2    ? bits(epilogue.b_scale, n)
              : thread % 4 == 2 ? bits(epilogue.alpha, 0)
                                : bits(epilogue.a_scale, 0);
    bias_ = bits(epilogue.bias, n);
  }

  [[nodiscard]] __device__ float first_row_factor() const { return bits_as<float>(from_lane(factor_, 3)); }

  [[nodiscard]] __device__ std::array<ColumnTerms, 2> columns(DType bias_type) const {
    const auto half = static_cast<std::uint16_t>(bias_);
    const float bias = bias_type == DType::float32   ? bits_as<float>(bias_)
                       : bias_type == DType::float16 ? Float16::widen(half)
                                                     : BFloat16::widen(half);
    const float factor = bits_as<float>(from_lane(factor_, 2)) * bits_as<float>(factor_);
    return {{{from_lane(factor, 0), from_lane(bias, 0)}, {from_lane(factor, 1), from_lane(bias, 1)}}};
  }

 private:
  __device__ static std::uint32_t bits(const Values& values, int index) {
    if (values.data == nullptr) return bits_as<std::uint32_t>(values.constant);
    if (values.dtype == DType::float32) return static_cast<const std::uint32_t*>(values.data)[index * values.stride];
    return static_cast<const std::uint16_t*>(values.data)[index * values.stride];
  }

  template <class Item>
  __device__ static Item from_lane(Item item, int lane) {
    return __shfl_sync(~0U, item, lane, 4);
  }

  std::uint32_t factor_;
  std::uint32_t bias_;
};

/// One thread's part in storing a tile: two adjacent columns of the output, for two tokens of each octet.
class TileStore {
 public:
  __device__ TileStore(const Tile& tile, const HeldTerms& terms, unsigned thread)
      : group_(tile.group),
        epilogue_(group_.product.epilogue),
        owned_(thread),
        columns_(terms.columns(epilogue_.bias.dtype)),
        first_row_factor_(terms.first_row_factor()),
        shortfall_(shortfall(group_.product.a.kind) * shortfall(group_.product.b.kind)),
        column_(tile.weights.first + static_cast<int>(owned_.even)),
        columns_left_(tile.weights.count - static_cast<int>(owned_.even)),
        first_token_(tile.tokens.first + first_owned_token(thread)),
        tokens_left_(columns_left_ > 0 ? tile.tokens.count - first_owned_token(thread) : 0) {}

  /// For GroupParams::direct, straight from registers. Only the last `Step` of the tokens may be absent.
  template <int Tokens, int Step>
  __device__ __forceinline__ void direct(const Sums<Tokens>& sums) const {
    if (columns_left_ <= 0) return;
    std::array<ColumnTerms, 2> columns = columns_;
    for (ColumnTerms& column : columns) column.factor = column.factor * first_row_factor_ * shortfall_;
    auto* to = start<std::uint16_t>();
#pragma unroll
    for (int first = 0; first < Tokens; first += kOctet, to += kOctet * epilogue_.stride) {
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        if (first < Tokens - Step || first + token < tokens_left_) {
          const float2 values{Epilogue::scaled(sums[first / 2 + token], columns[0], 1.0F),
                              Epilogue::scaled(sums[first / 2 + 2 + token], columns[1], 1.0F)};
          *reinterpret_cast<std::uint32_t*>(to + token * epilogue_.stride) = round_pair(values);
        }
      }
    }
  }

  /// For any output, from sums in memory, `stride` items an octet. It stores every `step`-th octet from `first`.
  /// It is one loop, so that it need not be compiled for each width.
  __device__ __forceinline__ void general(const float4* octets, int stride, int first, int step) const {
    with_dtype(epilogue_.dtype, [&]<class Out>(Out) {
      const bool uniform = epilogue_.a_scale.stride == 0 && epilogue_.row_scale.data == nullptr;
#pragma unroll 2
      for (int octet = first; octet * kOctet < tokens_left_; octet += step) {
        const float4 sums = octets[octet * stride];
        const int token = octet * kOctet;
        const int second = min(token + 1, tokens_left_ - 1);
        std::array<RowTerms, 2> rows{{{first_row_factor_, 1.0F}, {first_row_factor_, 1.0F}}};
        if (!uniform) rows = {epilogue_.row(first_token_ + token), epilogue_.row(first_token_ + second)};
        store<Out>(token, {sums.x, sums.z}, rows[0]);
        if (second != token) store<Out>(second, {sums.y, sums.w}, rows[1]);
      }
    });
  }

 private:
  /// Both values in the 16-bit output type, in the order of their columns.
  [[nodiscard]] __device__ std::uint32_t round_pair(float2 values) const {
    const auto bits = epilogue_.dtype == DType::float16 ? bits_as<std::uint32_t>(__float22half2_rn(values))
                                                        : bits_as<std::uint32_t>(__float22bfloat162_rn(values));
    return __byte_perm(bits, 0, owned_.swapped != 0 ? 0x1032 : 0x3210);
  }

  template <class Item>
  [[nodiscard]] __device__ Item* start() const {
    return static_cast<Item*>(epilogue_.out) + first_token_ * epilogue_.stride + column_;
  }

  template <class Out>
  __device__ __forceinline__ void store(int token, float2 sums, const RowTerms& row) const {
    using Pair = std::array<typename Out::Bits, 2>;
    Pair pair{epilogue_.finish<Out>(sums.x * shortfall_, columns_[0], row),
              epilogue_.finish<Out>(sums.y * shortfall_, columns_[1], row)};
    if (owned_.swapped != 0) pair = {pair[1], pair[0]};
    auto* const to = start<typename Out::Bits>() + token * epilogue_.stride;
    if (group_.paired) {
      store_word(to, bits_as<std::conditional_t<sizeof(Pair) == 8, uint2, std::uint32_t>>(pair));
    } else {
      to[0] = pair[0];
      if (columns_left_ > 1) to[1] = pair[1];
    }
  }

  const GroupParams& group_;
  const Epilogue& epilogue_;
  OwnedRows owned_;
  std::array<ColumnTerms, 2> columns_;
  float first_row_factor_;
  float shortfall_;
  int column_;
  int columns_left_;
  int first_token_;
  int tokens_left_;
};

}  // namespace blockscale::cuda::sm90
