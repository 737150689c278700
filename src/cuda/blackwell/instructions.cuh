// The instructions through which the Blackwell kernels multiply, and hand memory from warp to warp. A test build has a
// header of the same name from tests/model in its place, which runs on Hopper and checks how they are used.
//
// A whole warp calls each, with the same operands unless they are registers of a matrix or addresses of its rows. Where
// one thread must issue an instruction, that is always the same one.
#pragma once

#include <array>

#include "cuda/blackwell/operands.hpp"
#include "cuda/blackwell/platform.hpp"
#include "cuda/common/ring.cuh"

namespace blockscale::cuda::isa {

using ptx::grow_registers;
using ptx::Shared;
using ptx::shrink_registers;
using Barriers = WarpBarriers;

// Every thread calls these first and last.
__device__ __forceinline__ void begin_kernel() {}
__device__ __forceinline__ void end_kernel() {}

__device__ __forceinline__ void sync_block() { __syncthreads(); }

// Copies from global memory. With .shared::cluster as their target, sm_120 would call a routine of the driver.

__device__ __forceinline__ void arrive_expecting(Shared barrier, int bytes) {
  __syncwarp();
  if (ptx::elect_one()) ptx::barrier_arrive_expecting(barrier, bytes);
}

__device__ __forceinline__ void copy_bytes(Shared to, const void* from, int bytes, Shared barrier) {
  if (!ptx::elect_one()) return;
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void copy_box(Shared to, const blackwell::TensorMap& map, int3 at, Shared barrier) {
  if (!ptx::elect_one()) return;
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(
          to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier)
      : "memory");
}

// Each lane's own accesses to a slot.

__device__ __forceinline__ std::uint32_t load_word(Shared from) { return ptx::load_shared<4>(from); }
__device__ __forceinline__ void store_words(Shared to, uint4 words) { ptx::store_shared_16(to, words); }

// sm_120.

/// Four matrices of 8 rows of 16 bytes. With fewer `Bits`, a row is 16 packed codes and padding, and each gets a byte.
template <int Bits>
__device__ __forceinline__ uint4 load_matrices(Shared row) {
  uint4 v;
#define BLOCKSCALE_LDMATRIX(FORM)                                       \
  asm volatile("ldmatrix.sync.aligned." FORM " {%0, %1, %2, %3}, [%4];" \
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)             \
               : "r"(row)                                               \
               : "memory")
  if constexpr (Bits == 8) BLOCKSCALE_LDMATRIX("m8n8.x4.shared.b16");
  if constexpr (Bits == 6) BLOCKSCALE_LDMATRIX("m8n16.x4.shared.b8x16.b6x16_p32");
  if constexpr (Bits == 4) BLOCKSCALE_LDMATRIX("m8n16.x4.shared.b8x16.b4x16_p64");
#undef BLOCKSCALE_LDMATRIX
  return v;
}

/// Adds to 16 by 8 sums. Scales start at `byte` of each word, and both thread selectors are 0.
template <MmaKind Kind, Element A, Element B>
__device__ __forceinline__ void warp_mma(float4& d, uint4 a, uint2 b, std::uint32_t a_scales, std::uint32_t b_scales,
                                         std::uint16_t byte) {
#define BLOCKSCALE_MMA(FORM)                                                                               \
  asm("mma.sync.aligned." FORM                                                                             \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, {%10}, {%12, 0}, {%11}, {%12, 0};" \
      : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)                                                         \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(a_scales), "r"(b_scales), "h"(byte))
#define BLOCKSCALE_PAIR(X, Y)                                                    \
  if constexpr (Kind == MmaKind::mxf8f6f4 && A == Element::X && B == Element::Y) \
  BLOCKSCALE_MMA("kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32." #X "." #Y ".f32.ue8m0")
#define BLOCKSCALE_PAIRS(X) \
  BLOCKSCALE_PAIR(X, e4m3); \
  BLOCKSCALE_PAIR(X, e2m3); \
  BLOCKSCALE_PAIR(X, e3m2); \
  BLOCKSCALE_PAIR(X, e2m1)
  if constexpr (Kind == MmaKind::mxf4nvf4)
    BLOCKSCALE_MMA("kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col.f32.e2m1.e2m1.f32.ue4m3");
  if constexpr (Kind == MmaKind::mxf4)
    BLOCKSCALE_MMA("kind::mxf4nvf4.block_scale.scale_vec::2X.m16n8k64.row.col.f32.e2m1.e2m1.f32.ue8m0");
  BLOCKSCALE_PAIRS(e4m3);
  BLOCKSCALE_PAIRS(e2m3);
  BLOCKSCALE_PAIRS(e3m2);
  BLOCKSCALE_PAIRS(e2m1);
#undef BLOCKSCALE_PAIRS
#undef BLOCKSCALE_PAIR
#undef BLOCKSCALE_MMA
}

// sm_100. An address in tensor memory is a lane times 65536, plus a column.

/// Waits until the columns are free, and writes their address to `result`. The block may allocate no more.
__device__ __forceinline__ void allocate(Shared result, std::uint32_t columns) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(result), "r"(columns)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void deallocate(std::uint32_t address, std::uint32_t columns) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns) : "memory");
}

// A barrier orders tensor memory's instructions only between these.
__device__ __forceinline__ void fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
__device__ __forceinline__ void fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

/// Starts to copy an atom of scales to four columns.
__device__ __forceinline__ void copy_scales(std::uint32_t to, std::uint64_t from) {
  if (!ptx::elect_one()) return;
  asm volatile("tcgen05.cp.cta_group::1.32x128b.warpx4 [%0], %1;" ::"r"(to), "l"(from) : "memory");
}

/// Starts a multiplication, which follows the copies before it.
template <MmaKind Kind>
__device__ __forceinline__ void tensor_mma(std::uint32_t d, std::uint64_t a, std::uint64_t b, std::uint32_t instruction,
                                           std::uint32_t a_scales, std::uint32_t b_scales, bool adds) {
  if (!ptx::elect_one()) return;
#define BLOCKSCALE_MMA(FORM)                                                                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %6, 0; tcgen05.mma.cta_group::1.kind::" FORM        \
               " [%0], %1, %2, %3, [%4], [%5], p; }" ::"r"(d),                                     \
               "l"(a), "l"(b), "r"(instruction), "r"(a_scales), "r"(b_scales), "r"(adds ? 1U : 0U) \
               : "memory")
  if constexpr (Kind == MmaKind::mxf4nvf4) BLOCKSCALE_MMA("mxf4nvf4.block_scale.block16");
  if constexpr (Kind == MmaKind::mxf4) BLOCKSCALE_MMA("mxf4.block_scale.block32");
  if constexpr (Kind == MmaKind::mxf8f6f4) BLOCKSCALE_MMA("mxf8f6f4.block_scale.block32");
#undef BLOCKSCALE_MMA
}

/// Arrives once the warp's copies and multiplications so far are done.
__device__ __forceinline__ void commit(Shared barrier) {
  if (!ptx::elect_one()) return;
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Each lane reads 16 columns of one lane of tensor memory, and waits for them.
__device__ __forceinline__ std::array<float, 16> load_columns(std::uint32_t address) {
  std::array<float, 16> v;
  asm volatile(
      "tcgen05.ld.sync.aligned.32x32b.x16.b32 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
      "[%16]; tcgen05.wait::ld.sync.aligned;"
      : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]), "=f"(v[4]), "=f"(v[5]), "=f"(v[6]), "=f"(v[7]), "=f"(v[8]),
        "=f"(v[9]), "=f"(v[10]), "=f"(v[11]), "=f"(v[12]), "=f"(v[13]), "=f"(v[14]), "=f"(v[15])
      : "r"(address)
      : "memory");
  return v;
}

}  // namespace blockscale::cuda::isa
