// The slow, exact way to an element, for rows whose MX scales are too extreme for BF16.
#pragma once

#include "cuda/common/decoders.cuh"

namespace blockscale::cuda {

/// A run of an operand's rows.
struct Rows {
  int first;
  int count;
};

__device__ __forceinline__ bool block_fits_bf16(const Matrix& x, int row, int col, std::uint32_t byte) {
  if (byte < kTooLarge && (byte >= kLargeEnough || x.kind != Kind::mxfp8)) return true;
  if (byte < kLargeEnough) {  // as it is in a block of zeros, which must be quick to tell
    const std::uint8_t* codes = x.code_at(row, col);
    std::uint32_t any = 0;
#pragma unroll 16
    for (int i = 0; i < kRun; ++i) any |= codes[i];
    if (any % E4M3::kSign == 0) return true;
  }
#pragma unroll 1
  for (int i = 0; i < kRun; ++i) {
    const std::uint32_t bits = magnitude_bits(x.element(row, col + i) * E8M0::decode(byte));
    if (bits == kFloatInfinity || (bits < kFloatInfinity && bits % 0x10000 != 0)) return false;
  }
  return true;
}

/// A warp finds whether BF16 holds every value of a row of an MX operand.
__device__ __forceinline__ bool row_fits_bf16(const Matrix& x, int row, bool nan_scale_fits) {
  constexpr int kAtOnce = 4;
  bool fits = true;
#pragma unroll 1
  for (int col = static_cast<int>(threadIdx.x % 32) * kRun; col < x.cols; col += kAtOnce * 32 * kRun) {
    const auto column = [&](int i) { return min(col + i * 32 * kRun, x.cols - kRun); };
    std::uint32_t bytes = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) bytes |= std::uint32_t{*x.scale_at(row, column(i))} << 8 * i;
#pragma unroll 1
    for (int i = 0; i < kAtOnce && fits; ++i) {
      const std::uint32_t byte = bytes >> 8 * i & 0xFF;
      fits = byte == E8M0::kNan ? nan_scale_fits : block_fits_bf16(x, row, column(i), byte);
    }
  }
  return __all_sync(~0U, fits) != 0;
}

/// A warp computes again, in FP64, each element of a tile whose token is flagged or whose weight row does not fit.
/// The tile has at most 32 weight rows. `token_flags` is null, or has a byte for each row of a.
__device__ __forceinline__ void repair(const Product& product, Rows tokens, Rows weights,
                                       const std::uint8_t* token_flags) {
  std::uint32_t weight_flags = 0;
#pragma unroll 1
  for (int i = 0; i < weights.count && is_mx(product.b.kind); ++i) {
    if (!row_fits_bf16(product.b, weights.first + i, false)) weight_flags |= 1U << i;
  }
  __syncwarp();  // the stores that this replaces came from other lanes
#pragma unroll 1
  for (int m = tokens.first; m < tokens.first + tokens.count; ++m) {
    const std::uint32_t flags = token_flags != nullptr && token_flags[m] != 0 ? ~0U : weight_flags;
#pragma unroll 1
    for (int i = 0; i < weights.count; ++i) {
      if ((flags >> i & 1) == 0) continue;
      double sum = 0;
#pragma unroll 1
      for (int k = static_cast<int>(threadIdx.x % 32); k < product.a.cols; k += 32) {
        sum += product.a.value(m, k) * product.b.value(weights.first + i, k);
      }
      for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
      if (threadIdx.x % 32 == 0) product.epilogue.store(m, weights.first + i, static_cast<float>(sum));
    }
  }
}

}  // namespace blockscale::cuda
