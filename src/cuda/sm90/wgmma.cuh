// Hopper's warpgroup matrix instruction, with its 64 x 16 operand in registers.
#pragma once

#include "cuda/common/ptx.cuh"

namespace blockscale::cuda::wgmma {

/// Describes unswizzled 8x8 matrices: those of one octet of rows are `k_stride` bytes apart, and octets `row_stride`.
__device__ __forceinline__ std::uint64_t descriptor(ptx::Shared start, int k_stride, int row_stride) {
  return (start & 0x3FFFF) >> 4 | static_cast<std::uint64_t>(k_stride >> 4) << 16 |
         static_cast<std::uint64_t>(row_stride >> 4) << 32;
}

__device__ __forceinline__ std::uint64_t advance(std::uint64_t descriptor, int bytes) {
  return descriptor + bytes / 16;
}

/// ptxas wants each instruction to fit the registers that a thread starts with, whatever it is given later.
inline constexpr int kWidest = 192;

template <int N>
__device__ void instruction(float* d, uint4 a, std::uint64_t b);

// One specialization for each N, written by cmake/Wgmma.cmake: an asm statement cannot take a list of operands.
#include "wgmma_widths.inc"

/// d[64 x N] += a[64 x 16] * transpose(b[N x 16]), FP16 into FP32. A thread holds N / 2 sums.
template <int N, int RowStride>
__device__ __forceinline__ void multiply_add(float* d, uint4 a, std::uint64_t b) {
  if constexpr (N <= kWidest) {
    instruction<N>(d, a, b);
  } else {
    instruction<128>(d, a, b);
    instruction<N - 128>(d + 64, a, advance(b, 128 / 8 * RowStride));
  }
}

__device__ __forceinline__ void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most Pending committed batches are unfinished.
template <int Pending>
__device__ __forceinline__ void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving a register's reads and writes across this point.
__device__ __forceinline__ void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

__device__ __forceinline__ void pin(uint4& a) {
  asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

}  // namespace blockscale::cuda::wgmma
