// Which part of a tile a multiplier thread holds.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/common/ptx.cuh"
#include "cuda/sm90/params.hpp"

namespace blockscale::cuda::sm90 {

inline constexpr int kMultipliers = 32 * kMultiplierWarps;

/// This thread's number among the multipliers, which follow the loaders' warpgroup.
__device__ __forceinline__ unsigned multiplier_thread() {
  return (ptx::opaque(threadIdx.x) - 32 * kLoaderWarps) % kMultipliers;
}

/// The two weight rows that a thread owns. They are adjacent, so its results are adjacent in the output.
/// Half the threads take them in swapped order, which spreads a warp's reads over all banks of shared memory.
struct OwnedRows {
  unsigned even;
  unsigned swapped;

  __device__ explicit OwnedRows(unsigned thread) : even(thread / 4 * 2), swapped((thread >> 2 ^ thread >> 4) & 1) {}

  /// Row 0 is the one that wgmma calls lane / 4, and row 1 is eight further on.
  [[nodiscard]] __device__ unsigned row(unsigned i) const { return even + (i ^ swapped); }
};

/// Its two rows where wgmma itself reads them from shared memory.
__device__ constexpr unsigned natural_row(unsigned thread, unsigned i) {
  return thread / 32 * 16 + thread % 32 / 4 + 8 * i;
}

/// A thread owns this token of each octet, and the next.
__device__ __forceinline__ int first_owned_token(unsigned thread) { return static_cast<int>(thread % 4) * 2; }

/// A thread's sums, in wgmma's order: [octet][its two rows][its two tokens].
template <int Tokens>
using Sums = std::array<float, Tokens / 2>;

/// Two results in FP16 or BF16.
__device__ __forceinline__ std::uint32_t round_pair(float2 values, bool half) {
  return half ? bits_as<std::uint32_t>(__float22half2_rn(values))
              : bits_as<std::uint32_t>(__float22bfloat162_rn(values));
}

}  // namespace blockscale::cuda::sm90
