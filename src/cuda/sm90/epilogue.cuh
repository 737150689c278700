// Scales a tile's sums, rounds them and stores them.
#pragma once

#include "cuda/common/decoders.cuh"
#include "cuda/sm90/sums.cuh"
#include "cuda/sm90/tile.cuh"
#include "format/item.hpp"

namespace blockscale::cuda::sm90 {

/// What the epilogue needs for a thread's two weight rows: their operand's global scales, the other's first, alpha and
/// the bias. They are loaded before the sums are made and first used after, which hides the wait. Four lanes have the
/// same rows, so each holds only a share.
class HeldTerms {
 public:
  __device__ HeldTerms(const Tile& tile, unsigned thread, bool exchanged) {
    const Epilogue& epilogue = tile.group.product.epilogue;
    const Values& own = exchanged ? epilogue.a_scale : epilogue.b_scale;
    const Values& other = exchanged ? epilogue.b_scale : epilogue.a_scale;
    const int row = tile.weights.first + min(static_cast<int>(exchanged ? natural_row(thread, thread % 2)
                                                                        : OwnedRows(thread).row(thread % 2)),
                                             tile.weights.count - 1);
    tile.wait_for_inputs();
    factor_ = thread % 4 < 2 ? bits(own, row) : thread % 4 == 2 ? bits(epilogue.alpha, 0) : bits(other, 0);
    bias_ = exchanged ? 0 : bits(epilogue.bias, row);
  }

  [[nodiscard]] __device__ float own_scale(int row) const { return from_lane(bits_as<float>(factor_), row); }
  [[nodiscard]] __device__ float alpha() const { return from_lane(bits_as<float>(factor_), 2); }
  [[nodiscard]] __device__ float first_other_scale() const { return from_lane(bits_as<float>(factor_), 3); }

  [[nodiscard]] __device__ float bias(int row, DType dtype) const {
    const auto half = static_cast<std::uint16_t>(bias_);
    return from_lane(dtype == DType::float32   ? bits_as<float>(bias_)
                     : dtype == DType::float16 ? Float16::widen(half)
                                               : BFloat16::widen(half),
                     row);
  }

 private:
  __device__ static std::uint32_t bits(const Values& values, int index) {
    if (values.data == nullptr) return bits_as<std::uint32_t>(values.constant);
    if (values.dtype == DType::float32) return static_cast<const std::uint32_t*>(values.data)[index * values.stride];
    return static_cast<const std::uint16_t*>(values.data)[index * values.stride];
  }

  __device__ static float from_lane(float value, int lane) { return __shfl_sync(~0U, value, lane, 4); }

  std::uint32_t factor_;
  std::uint32_t bias_;
};

/// Two values in a 16-bit type.
__device__ __forceinline__ std::uint32_t round_pair(float2 values, DType dtype) {
  return dtype == DType::float16 ? bits_as<std::uint32_t>(__float22half2_rn(values))
                                 : bits_as<std::uint32_t>(__float22bfloat162_rn(values));
}

/// Stores two adjacent elements, or the first alone.
template <class Bits>
__device__ __forceinline__ void store_pair(Bits* to, std::array<Bits, 2> pair, bool paired, bool both) {
  if (paired) {
    store_word(to, bits_as<std::conditional_t<sizeof(Bits) == 4, uint2, std::uint32_t>>(pair));
  } else {
    to[0] = pair[0];
    if (both) to[1] = pair[1];
  }
}

/// One thread's part in storing a tile: two adjacent columns of the output, for two tokens of each octet.
class TileStore {
 public:
  __device__ TileStore(const Tile& tile, const HeldTerms& terms, unsigned thread)
      : group_(tile.group),
        epilogue_(group_.product.epilogue),
        owned_(thread),
        columns_{{{terms.alpha() * terms.own_scale(0), terms.bias(0, epilogue_.bias.dtype)},
                  {terms.alpha() * terms.own_scale(1), terms.bias(1, epilogue_.bias.dtype)}}},
        first_row_factor_(terms.first_other_scale()),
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
          *reinterpret_cast<std::uint32_t*>(to + token * epilogue_.stride) =
              __byte_perm(round_pair(values, epilogue_.dtype), 0, owned_.swapped != 0 ? 0x1032 : 0x3210);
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
    store_pair(start<typename Out::Bits>() + token * epilogue_.stride, pair, group_.paired, columns_left_ > 1);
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

/// The same where a and b are exchanged: two rows of the output, and two adjacent columns of each octet.
class ExchangedTileStore {
 public:
  __device__ ExchangedTileStore(const Tile& tile, const HeldTerms& terms, unsigned thread)
      : tile_(tile),
        epilogue_(tile.group.product.epilogue),
        thread_(thread),
        column_(first_owned_token(thread)),
        first_column_factor_(terms.alpha() * terms.first_other_scale()),
        row_factors_{terms.own_scale(0), terms.own_scale(1)} {}

  /// Neighbouring lanes trade pairs, so that four of them fill a sector.
  template <int Columns, int Step>
  __device__ __forceinline__ void direct(const Sums<Columns>& sums) const {
    const bool odd = column_ % 4 != 0;
    const int column = odd ? column_ + kOctet - 2 : column_;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float factor = first_column_factor_ * row_factors_[i];
      const auto pair = [&](int at) {
        return round_pair({sums[at + 2 * i] * factor, sums[at + 2 * i + 1] * factor}, epilogue_.dtype);
      };
      std::uint16_t* const to = start<std::uint16_t>(i) + column;
#pragma unroll
      for (int first = 0; first < Columns; first += 2 * kOctet) {
        const std::uint32_t left = pair(first / 2);
        const std::uint32_t right = pair(first / 2 + 4);
        const std::uint32_t traded = __shfl_xor_sync(~0U, odd ? left : right, 1);
        if (has_row(i) && (first < Columns - Step || first + column < tile_.tokens.count)) {
          store_word(to + first, odd ? uint2{traded, right} : uint2{left, traded});
        }
      }
    }
  }

  __device__ __forceinline__ void general(const float4* octets, int stride, int first, int step) const {
    const auto row = [&](int i) {
      return RowTerms{row_factors_[i],
                      has_row(i) ? epilogue_.row_scale[tile_.weights.first + natural_row(thread_, i)] : 1.0F};
    };
    const std::array<RowTerms, 2> rows{row(0), row(1)};
    with_dtype(epilogue_.dtype, [&]<class Out>(Out) {
      const bool uniform = epilogue_.b_scale.stride == 0 && epilogue_.bias.data == nullptr;
#pragma unroll 2
      for (int octet = first; octet * kOctet + column_ < tile_.tokens.count; octet += step) {
        const auto sums = bits_as<std::array<float, 4>>(float4(octets[octet * stride]));
        const int column = octet * kOctet + column_;
        const int second = min(column + 1, tile_.tokens.count - 1);
        std::array<ColumnTerms, 2> columns{{{first_column_factor_, -0.0F}, {first_column_factor_, -0.0F}}};
        if (!uniform)
          columns = {epilogue_.column(tile_.tokens.first + column), epilogue_.column(tile_.tokens.first + second)};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (!has_row(i)) continue;
          store_pair(start<typename Out::Bits>(i) + column,
                     {epilogue_.finish<Out>(sums[2 * i], columns[0], rows[i]),
                      epilogue_.finish<Out>(sums[2 * i + 1], columns[1], rows[i])},
                     tile_.group.paired, second != column);
        }
      }
    });
  }

 private:
  [[nodiscard]] __device__ bool has_row(int i) const {
    return static_cast<int>(natural_row(thread_, i)) < tile_.weights.count;
  }

  template <class Item>
  [[nodiscard]] __device__ Item* start(int i) const {
    return static_cast<Item*>(epilogue_.out) + (tile_.weights.first + natural_row(thread_, i)) * epilogue_.stride +
           tile_.tokens.first;
  }

  const Tile& tile_;
  const Epilogue& epilogue_;
  unsigned thread_;
  int column_;
  float first_column_factor_;
  std::array<float, 2> row_factors_;
};

template <Scheme S>
using StoreOf = std::conditional_t<plan::uses_fp8_cores(S), ExchangedTileStore, TileStore>;

}  // namespace blockscale::cuda::sm90
