// Hopper's warpgroup matrix instruction.
#pragma once

#include <array>

#include "cuda/common/ptx.cuh"

namespace blockscale::cuda::wgmma {

/// Describes unswizzled 8x8 matrices: those of one octet of rows are `k_stride` bytes apart, and octets `row_stride`.
__device__ __forceinline__ std::uint64_t descriptor(ptx::Shared start, int k_stride, int row_stride) {
  // Opaque, so that it is made where it is asked for, and not just before it is used.
  return static_cast<std::uint64_t>(row_stride >> 4) << 32 | ptx::opaque((start & 0x3FFFF) >> 4 | k_stride >> 4 << 16);
}

/// Describes rows of 128 bytes as TMA swizzles them. They start at a multiple of 1 KB.
__device__ __forceinline__ std::uint64_t swizzled_descriptor(ptx::Shared start) {
  return descriptor(start, 16, 1024) | std::uint64_t{1} << 62;
}

__device__ __forceinline__ std::uint64_t advance(std::uint64_t descriptor, int bytes) {
  const std::uint32_t low = static_cast<std::uint32_t>(descriptor) + bytes / 16;  // it never carries
  return (descriptor & ~std::uint64_t{0xFFFFFFFF}) | low;
}

/// ptxas wants each instruction to fit the registers that a thread starts with, whatever it is given later.
inline constexpr int kWidest = 192;

/// d[64 x N] += a[64 x 32 bytes] * transpose(b[N x 32 bytes]), in FP32. A thread holds N / 2 sums.
/// `f16`, `bf16`, `e4m3` and `e4m3_anew`, which overwrites d, take a from registers. `e4m3<Adds>` takes it from shared
/// memory, and with Adds = 0 overwrites d.
template <int N>
struct Instruction;

// One specialization for each N, written by cmake/Wgmma.cmake: an asm statement cannot take a list of operands.
#include "wgmma_widths.inc"

/// For 16-bit inputs and any N up to 256.
template <bool Fp16, int N, int RowStride>
__device__ __forceinline__ void multiply_add(float* d, uint4 a, std::uint64_t b) {
  if constexpr (N > kWidest) {
    multiply_add<Fp16, 128, RowStride>(d, a, b);
    multiply_add<Fp16, N - 128, RowStride>(d + 64, a, advance(b, 128 / 8 * RowStride));
  } else if constexpr (Fp16) {
    Instruction<N>::f16(d, a, b);
  } else {
    Instruction<N>::bf16(d, a, b);
  }
}

__device__ __forceinline__ void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all committed batches.
__device__ __forceinline__ void wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

/// Keeps the compiler from moving a register's reads and writes across this point.
__device__ __forceinline__ void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

__device__ __forceinline__ void pin(uint4& a) {
  asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

template <class Item, std::size_t Count>
__device__ __forceinline__ void pin(std::array<Item, Count>& items) {
#pragma unroll
  for (Item& item : items) pin(item);
}

}  // namespace blockscale::cuda::wgmma
