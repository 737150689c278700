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

/// A warp computes again, in FP64, each element of a tile whose token is flagged or whose weight row does not fit.
/// The tile has at most 32 weight rows. `token_flags` is null, or has a byte for each row of a.
/// It leaves out the tokens for which `owned` is false.
template <class Owned>
__device__ __forceinline__ void repair(const Product& product, Rows tokens, Rows weights,
                                       const std::uint8_t* token_flags, Owned owned) {
  std::uint32_t weight_flags = 0;
#pragma unroll 1
  for (int i = 0; i < weights.count && is_mx(product.b.kind); ++i) {
    if (!row_fits_bf16(product.b, weights.first + i, false)) weight_flags |= 1U << i;
  }
  __syncwarp();  // the stores that this replaces came from other lanes
#pragma unroll 1
  for (int m = tokens.first; m < tokens.first + tokens.count; ++m) {
    if (!owned(m)) continue;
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
