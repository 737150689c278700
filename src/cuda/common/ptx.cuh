// Named wrappers of single PTX instructions. Shared memory is addressed by 32-bit offsets.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

namespace blockscale::cuda::ptx {

using Shared = std::uint32_t;

/// Hopper brought clusters, and with them dependent launch.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
inline constexpr bool kHasClusters = false;
#else
inline constexpr bool kHasClusters = true;
#endif

__device__ __forceinline__ Shared shared_address(const void* pointer) {
  return static_cast<Shared>(__cvta_generic_to_shared(pointer));
}

/// Hides where a value came from, so that the compiler does not hoist what follows from it and hold that in registers.
__device__ __forceinline__ unsigned opaque(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// The same for an address in global memory, which the compiler might else work out anew at each use.
__device__ __forceinline__ const std::uint8_t* opaque(const std::uint8_t* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

__device__ __forceinline__ std::uint64_t opaque_wide(std::uint64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

__device__ __forceinline__ int bit_width(int value) { return 32 - __clz(value); }

/// Each of the selector's four low nibbles picks a byte of the two words. With its top bit set, it gives that byte's
/// top bit eight times.
__device__ __forceinline__ std::uint32_t permute(std::uint32_t low, std::uint32_t high, std::uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

/// True in one lane of a converged warp.
__device__ __forceinline__ bool elect_one() {
  std::uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// One load from global memory. In C++ it is split up, to share code with a nearby unaligned path.
__device__ __forceinline__ uint4 load(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
  return v;
}

/// An address in global memory, some steps further on. In C++ that takes several instructions.
__device__ __forceinline__ const std::uint8_t* advanced(const std::uint8_t* address, unsigned steps, unsigned step) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(steps), "r"(step));
  __builtin_assume(__isGlobal(address));
  return address;
}

/// The same in either global or shared memory.
__device__ __forceinline__ std::byte* advanced(std::byte* address, unsigned steps, unsigned step) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(steps), "r"(step));
  return address;
}

// Single stores to either global or shared memory. In C++ a condition on each would be a branch.

__device__ __forceinline__ void store_if(bool wanted, void* to, std::uint32_t v) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.u32 [%1], %2; }" ::"r"(wanted ? 1 : 0), "l"(to), "r"(v));
}

__device__ __forceinline__ void store_if(bool wanted, void* to, uint2 v) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.v2.u32 [%1], {%2, %3}; }" ::"r"(wanted ? 1 : 0), "l"(to),
               "r"(v.x), "r"(v.y));
}

// Shared memory.

__device__ __forceinline__ uint4 load_shared_16(Shared from) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

__device__ __forceinline__ uint2 load_shared_8(Shared from) {
  uint2 v;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(from) : "memory");
  return v;
}

/// 1, 2 or 4 bytes.
template <int Bytes>
__device__ __forceinline__ std::uint32_t load_shared(Shared from) {
  std::uint32_t v = 0;
  asm volatile("ld.shared.u%2 %0, [%1];" : "=r"(v) : "r"(from), "n"(8 * Bytes) : "memory");
  return v;
}

template <int Bytes>
__device__ __forceinline__ void store_shared(Shared to, std::uint32_t v) {
  asm volatile("st.shared.u%2 [%0], %1;" ::"r"(to), "r"(v), "n"(8 * Bytes) : "memory");
}

__device__ __forceinline__ void store_shared_volatile(Shared to, std::uint32_t v) {
  asm volatile("st.volatile.shared.u32 [%0], %1;" ::"r"(to), "r"(v) : "memory");
}

__device__ __forceinline__ void store_shared_16(Shared to, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

/// Four 8x8 matrices of 16-bit values, as the tensor cores spread them over a warp. Lane l gives the place of row l.
__device__ __forceinline__ void store_matrices(Shared row, uint4 v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

/// Orders this thread's loads and stores of shared memory before the tensor cores' and the copy engine's accesses.
__device__ __forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Barriers in shared memory.

__device__ __forceinline__ void barrier_init(Shared barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void barrier_arrive(Shared barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void barrier_arrive_expecting(Shared barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/// It is not an arrival.
__device__ __forceinline__ void barrier_expect(Shared barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/// The same as barrier_wait, but it does not wait.
__device__ __forceinline__ bool barrier_test(Shared barrier, std::uint32_t parity) {
  std::uint32_t done = 0;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(done)
               : "r"(barrier), "r"(parity)
               : "memory");
  return done != 0;
}

__device__ __forceinline__ void barrier_wait(Shared barrier, std::uint32_t parity) {
  asm volatile(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// A block's numbered barriers. __syncthreads has the first.

inline constexpr unsigned kBarriers = 16;

/// Waits for some of the block's threads.
template <int Threads>
__device__ __forceinline__ void sync_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}

/// Waits for all of the block's threads, which may be in different places of the code.
template <int Threads>
__device__ __forceinline__ void sync_block() {
  asm volatile("bar.sync 2, %0;" ::"n"(Threads) : "memory");
}

/// Like sync_threads, and returns whether the condition holds in any of them.
template <int Threads>
__device__ __forceinline__ bool sync_threads_or(bool condition) {
  std::uint32_t any = condition ? 1 : 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, 1, %1, p; selp.u32 %0, 1, 0, p; }"
               : "+r"(any)
               : "n"(Threads)
               : "memory");
  return any != 0;
}

/// Waits for the caller's warpgroup, which is one of the first four.
__device__ __forceinline__ void sync_warpgroup() {
  asm volatile("bar.sync %0, 128;" ::"r"(4 + opaque(threadIdx.x) / 128) : "memory");
}

// One warp waits for another, at a barrier from 8 on. A branch would part the wgmma around these.

__device__ __forceinline__ void sync_pair_if(bool wanted, unsigned barrier) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p bar.sync %1, 64; }" ::"r"(wanted ? 1 : 0), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void arrive_at_pair_if(bool wanted, unsigned barrier) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p bar.arrive %1, 64; }" ::"r"(wanted ? 1 : 0), "r"(barrier)
               : "memory");
}

// Clusters. Their barrier counts the threads that have not exited.

/// Without clusters, each block is one.
__device__ __forceinline__ unsigned cluster_in_grid() {
  unsigned index = blockIdx.x;
  if constexpr (kHasClusters) asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ unsigned block_in_cluster() {
  unsigned rank = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

/// Before an arrival, it orders the thread's stores to shared memory without waiting for those to global memory.
__device__ __forceinline__ void release_shared_to_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

/// It orders nothing.
__device__ __forceinline__ void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// The same place in another block of this cluster.
__device__ __forceinline__ Shared in_block(Shared address, int block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

/// Reads the shared memory of a block of this cluster.
__device__ __forceinline__ float4 load_cluster_16(Shared from) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

/// Stores to a block of this cluster, and counts the bytes on one of its barriers.
__device__ __forceinline__ void send(Shared to, std::uint32_t v, Shared barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(to), "r"(v),
               "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void send(Shared to, float4 v, Shared barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(barrier)
      : "memory");
}

// Asynchronous copies from global to shared memory.

template <int Bytes>
__device__ __forceinline__ void copy_async(Shared to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(Bytes) : "memory");
}

__device__ __forceinline__ void copy_async_16(Shared to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

/// Unless the source is `present`, it writes zeros.
__device__ __forceinline__ void copy_async_16(Shared to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for the copies that this thread has committed.
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

/// Keeps the barrier's phase open until this thread's copy_async calls so far have landed. It is not an arrival.
__device__ __forceinline__ void barrier_track_copies(Shared barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// How readily L2 gives up what a copy reads. The values are the policies that createpolicy makes.
enum class Eviction : std::uint64_t { normal = 0x1000000000000000, first = 0x12F0000000000000 };

__device__ __forceinline__ void tma_copy(Shared to, const void* from, int bytes, Shared barrier, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(static_cast<std::uint64_t>(eviction))
      : "memory");
}

__device__ __forceinline__ void tma_copy_box(Shared to, const CUtensorMap& map, int3 at, Shared barrier,
                                             Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, "
      "%3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(static_cast<std::uint64_t>(eviction))
      : "memory");
}

// Asynchronous copies from shared to global memory.

__device__ __forceinline__ void tma_store_box(const CUtensorMap& map, int3 at, Shared from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map), "r"(at.x),
               "r"(at.y), "r"(at.z), "r"(from)
               : "memory");
}

__device__ __forceinline__ void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until the copies that this thread has committed have read their sources.
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Requests to the caches.

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void prefetch_near(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
}

__device__ __forceinline__ void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

__device__ __forceinline__ void prefetch_bytes(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

/// Loads that make L2 fetch the whole 256 bytes around them, which memory serves better than several small parts.
__device__ __forceinline__ void load_widely(uint4& v, const void* from) {
  asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
}

__device__ __forceinline__ void load_widely(uint2& v, const void* from) {
  asm volatile("ld.global.L2::256B.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(from));
}

// Dependent launch. Without it, a kernel starts only when the previous one has ended.

__device__ __forceinline__ void wait_for_previous_kernel() {
  if constexpr (kHasClusters) asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ __forceinline__ void allow_next_kernel() {
  if constexpr (kHasClusters) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// The registers of each thread of a warpgroup.

template <int Registers>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace blockscale::cuda::ptx
