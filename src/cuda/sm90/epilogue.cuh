// Scales a tile's sums, rounds them and stores them.
#pragma once

#include "cuda/sm90/sums.cuh"
#include "cuda/sm90/tile.cuh"
#include "format/dense.hpp"
#include "format/epilogue.hpp"
#include "format/item.hpp"

namespace blockscale::cuda::sm90 {

__device__ __forceinline__ float value_of(const RowFactor& factor, int row) {
  return factor.data == nullptr ? factor.value : factor.data[row * factor.stride];
}

/// What multiplies a thread's two columns of one band. It is loaded before the sums are made, which hides the wait.
struct BandFactors {
  float alpha;
  float first_token_scale;
  std::array<float, 2> weight_scales;

  __device__ BandFactors(const Tile& tile, int band, unsigned thread)
      : alpha(value_of(tile.group.output.alpha, 0)), first_token_scale(value_of(tile.group.output.token_scale, 0)) {
#pragma unroll
    for (unsigned i = 0; i < 2; ++i) {
      const int row = min(band * kBandRows + static_cast<int>(OwnedRows(thread).row(i)), tile.weights.count - 1);
      weight_scales[i] = value_of(tile.group.output.weight_scale, tile.weights.first + row);
    }
  }

  /// It also undoes the decoder's factor on both operands, which is exact.
  [[nodiscard]] __device__ float2 for_token(float token_scale) const {
    const auto factor = [&](int i) {
      return element_factor(column_factor(alpha, weight_scales[i]), token_scale) *
             (kDecodedShortfall * kDecodedShortfall);
    };
    return {factor(0), factor(1)};
  }
};

/// One thread's part in storing one band: two adjacent columns of the output, for two tokens of each octet.
class BandStore {
 public:
  __device__ BandStore(const Tile& tile, int band, unsigned thread)
      : out_(tile.group.output),
        owned_(thread),
        first_column_(tile.weights.first + band * kBandRows),
        columns_left_(tile.weights.count - band * kBandRows - static_cast<int>(owned_.even)),
        first_token_(tile.tokens.first + first_owned_token(thread)),
        tokens_left_(tile.tokens.count - first_owned_token(thread)) {}

  /// For Output::direct, straight from registers. Tokens is the tile's width, so only the last octet can be short.
  template <int Tokens>
  __device__ __forceinline__ void direct(const BandSums<Tokens>& sums, const BandFactors& band) const {
    if (columns_left_ <= 0) return;
    const float2 factors = band.for_token(band.first_token_scale);
    auto* to = start<std::uint16_t>();
#pragma unroll
    for (int octet = 0; octet < Tokens / kOctet; ++octet, to += kOctet * out_.stride) {
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        if (octet + 1 < Tokens / kOctet || octet * kOctet + token < tokens_left_) {
          *reinterpret_cast<std::uint32_t*>(to + token * out_.stride) =
              round_pair(scaled(&sums[4 * octet], token, factors));
        }
      }
    }
  }

  /// For any output, from sums in local memory. It is one loop, so that it need not be compiled for each width.
  __device__ __forceinline__ void general(const float4* octets, const BandFactors& band) const {
    if (columns_left_ <= 0) return;
#pragma unroll 4
    for (int first = 0; first < tokens_left_; first += kOctet) {
      const auto sums = bits_as<std::array<float, 4>>(float4(octets[first / kOctet]));
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        if (first + token >= tokens_left_) break;
        const float2 values =
            scaled(sums.data(), token, band.for_token(value_of(out_.token_scale, first_token_ + first + token)));
        const std::int64_t offset = (first + token) * out_.stride;
        if (out_.dtype == DType::float32) {
          store_pair(start<float>() + offset, owned_.swapped != 0 ? float2{values.y, values.x} : values);
        } else {
          store_pair(start<std::uint16_t>() + offset, bits_as<ushort2>(round_pair(values)));
        }
      }
    }
  }

 private:
  __device__ static float2 scaled(const float* octet, int token, float2 factors) {
    return {octet[token] * factors.x, octet[2 + token] * factors.y};
  }

  /// Both values in the 16-bit output type, in the order of their columns.
  [[nodiscard]] __device__ std::uint32_t round_pair(float2 values) const {
    const auto bits = out_.dtype == DType::float16 ? bits_as<std::uint32_t>(__float22half2_rn(values))
                                                   : bits_as<std::uint32_t>(__float22bfloat162_rn(values));
    return __byte_perm(bits, 0, owned_.swapped != 0 ? 0x1032 : 0x3210);
  }

  template <class Item>
  [[nodiscard]] __device__ Item* start() const {
    return static_cast<Item*>(out_.data) + first_token_ * out_.stride + first_column_ + owned_.even;
  }

  template <class Item, class Pair>
  __device__ void store_pair(Item* to, Pair pair) const {
    if (out_.paired) {
      store_word(to, bits_as<std::conditional_t<sizeof(Pair) == 8, uint2, std::uint32_t>>(pair));
    } else {
      to[0] = pair.x;
      if (columns_left_ > 1) to[1] = pair.y;
    }
  }

  const Output& out_;
  OwnedRows owned_;
  int first_column_;
  int columns_left_;
  int first_token_;
  int tokens_left_;
};

}  // namespace blockscale::cuda::sm90
