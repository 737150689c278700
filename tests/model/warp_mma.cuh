// sm_120's block-scaled mma.sync, and the ldmatrix that widens codes for it.
#pragma once

#include "tensor_memory.cuh"

namespace blockscale::model {

using cuda::isa::Element;

/// `loaded` is what an ordinary ldmatrix gave for one matrix.
__device__ inline std::uint32_t widen_padded(std::uint32_t loaded, int bits) {
  std::uint32_t widened = 0;
  for (int byte = 0; byte < 4; ++byte) {
    const auto [row, element] = place_in_padded_matrix(lane(), byte);
    const int holder = 4 * row + element * bits / 32;
    const std::uint64_t words = __shfl_sync(~0U, loaded, holder) | std::uint64_t{__shfl_sync(~0U, loaded, holder + 1)}
                                                                       << 32;
    widened |= field(words >> element * bits % 32, 0, bits - 1) << 8 * byte;
  }
  return widened;
}

/// One of a register's. In a byte of its own, FP6 is the low six bits and FP4 the middle four.
__device__ inline float element_of(std::uint32_t reg, int index, MmaKind kind, Element element) {
  if (kind != MmaKind::mxf8f6f4) return value_of({2, 1}, field(reg, 4 * index, 4 * index + 3));
  const std::uint32_t byte = field(reg, 8 * index, 8 * index + 7);
  if (element == Element::e4m3) return value_of({4, 3}, byte);
  require(byte < 64 && (element != Element::e2m1 || byte % 4 == 0), "a code's byte has padding that is not zero");
  if (element == Element::e2m1) return value_of({2, 1}, byte / 4);
  return element == Element::e2m3 ? value_of({2, 3}, byte) : value_of({3, 2}, byte);
}

/// For each warp, and each place along K.
__device__ inline auto& decoded_rows() {
  __shared__ std::array<std::array<std::array<std::uint16_t, 24>, 64>, kWarps> rows;
  return rows;
}

struct WarpOperands {
  std::array<std::uint32_t, 4> a;
  std::array<std::uint32_t, 2> b;
  std::uint32_t a_scales;
  std::uint32_t b_scales;
  int byte;
};

template <MmaKind Kind>
__device__ __noinline__ float4 multiply_in_warp(Element a_type, Element b_type, WarpOperands operands, float4 before) {
  constexpr int kEach = depth_of(Kind) / 8;
  constexpr int kBlock = depth_of(Kind) / scales_of(Kind);
  require(operands.byte < 4 && operands.byte % scales_of(Kind) == 0, "illegal id of scales");

  // The 16 rows of A and then the 8 of B, as the upper halves of FP32 values.
  const auto at = [](int row, int k) -> std::uint16_t& { return decoded_rows()[warp()][k][row]; };
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 6 * kEach; ++i) {
    const int reg = i / kEach % 4;
    const bool of_a = i < 4 * kEach;
    const auto [row, k] = of_a ? place_in_a(lane(), reg, i % kEach, kEach) : place_in_b(lane(), reg, i % kEach, kEach);
    const float value = element_of(of_a ? operands.a[reg] : operands.b[reg], i % kEach, Kind, of_a ? a_type : b_type);
    at(of_a ? row : 16 + row, k) = __float_as_uint(value) >> 16;
  }
  __syncwarp();

  auto sums = __builtin_bit_cast(std::array<float, 4>, before);
#pragma unroll
  for (int reg = 0; reg < 4; ++reg) {
    const auto [m, n] = place_in_sums(lane(), reg);
    const std::uint32_t a_scales = __shfl_sync(~0U, operands.a_scales, lane_of_a_scales(m));
    const std::uint32_t b_scales = __shfl_sync(~0U, operands.b_scales, lane_of_b_scales(n));
    double total = 0;
#pragma unroll 1
    for (int block = 0; block < scales_of(Kind); ++block) {
      float sum = 0;
      for (int k = block * kBlock; k < (block + 1) * kBlock; ++k) {
        sum = fmaf(__uint_as_float(at(m, k) << 16), __uint_as_float(at(16 + n, k) << 16), sum);
      }
      const int bit = 8 * (operands.byte + block);
      total += sum * scale_of(Kind != MmaKind::mxf4nvf4, field(a_scales, bit, bit + 7)) *
               scale_of(Kind != MmaKind::mxf4nvf4, field(b_scales, bit, bit + 7));
    }
    sums[reg] = static_cast<float>(sums[reg] + total);
  }
  return __builtin_bit_cast(float4, sums);
}

}  // namespace blockscale::model
