// The slow, exact way to an element, for rows whose MX scales are too extreme for BF16.
#pragma once

#include "cuda/common/decoders.cuh"
#include "format/experts.hpp"

namespace blockscale::cuda {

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
  constexpr int kStep = 32 * kRun;
  const int first = static_cast<int>(threadIdx.x % 32) * kRun;
  const std::uint8_t* const start = x.scale_at(row, first);
  const int stride = x.interleaved ? 32 * Interleaved::kRows : 32;
  const std::uint32_t least = x.kind == Kind::mxfp8 ? kLargeEnough : 0;
  const int count = (x.cols + kStep - 1 - first) / kStep;
  std::uint32_t furthest = 0;
#pragma unroll 1
  for (int done = 0; done < count; done += 16) {
    const std::uint8_t* const next = start + std::int64_t{done} * stride;
#pragma unroll
    for (int i = 0; i < 16; ++i) furthest = max(furthest, next[min(i, count - 1 - done) * stride] - least);
  }
  bool fits = true;
#pragma unroll 1
  for (int i = 0; i < count && fits && furthest >= kTooLarge - least; ++i) {
    const std::uint32_t byte = start[std::int64_t{i} * stride];
    fits = byte == E8M0::kNan ? nan_scale_fits : block_fits_bf16(x, row, first + i * kStep, byte);
  }
  return __all_sync(~0U, fits) != 0;
}

/// A warp finds a bit for each of up to 32 columns whose weights BF16 cannot hold.
__device__ __forceinline__ std::uint32_t unfit_rows(const Product& product, Rows columns) {
  std::uint32_t unfit = 0;
#pragma unroll 1
  for (int i = 0; i < columns.count && is_mx(product.b.kind); ++i) {
    if (!row_fits_bf16(product.b, product.epilogue.gate.row_of_b(columns.first + i), false)) unfit |= 1U << i;
  }
  return unfit;
}

/// Lane l has the sum of a token with the l-th of the columns. A warp computes the `chosen` ones again, in FP64.
template <class TokenValue>
__device__ __forceinline__ float sum_again(const Product& product, Rows columns, std::uint32_t chosen, float own,
                                           TokenValue token_value) {
  const int lane = static_cast<int>(threadIdx.x % 32);
#pragma unroll 1
  for (int i = 0; i < columns.count; ++i) {
    if ((chosen >> i & 1) == 0) continue;
    const int row = product.epilogue.gate.row_of_b(columns.first + i);
    double sum = 0;
#pragma unroll 1
    for (int k = lane; k < product.a.cols; k += 32) sum += token_value(k) * product.b.value(row, k);
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
    if (lane == i) own = static_cast<float>(sum);
  }
  return own;
}

}  // namespace blockscale::cuda
