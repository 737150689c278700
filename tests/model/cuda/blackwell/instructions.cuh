// Stands in for src/cuda/blackwell/instructions.cuh on Hopper. Barriers, TMA and the ordinary ldmatrix are real, and
// gain only their bookkeeping. It sees nothing of a kernel but the operands of its instructions.
#pragma once

#include "cuda/blackwell/platform.hpp"
#include "cuda/common/ring.cuh"
#include "warp_mma.cuh"

namespace blockscale::model {
namespace {

/// In global memory, so that shared memory is laid out as on the real GPU.
struct Block {
  struct alignas(16) Cleared {
    Order order;
    TensorState tensor;
  };

  Cleared state;
  TensorData data;
  int is_taken;
};

constexpr int kResidentBlocks = 160;

// NOLINTBEGIN(misc-definitions-in-headers): each kernel has its own
__device__ std::array<Block, kResidentBlocks> blocks;
__shared__ int own_block;
// NOLINTEND(misc-definitions-in-headers)

__device__ inline Order& order() { return blocks[own_block].state.order; }

__device__ inline TensorMemory tensor_memory() {
  return {order(), blocks[own_block].state.tensor, blocks[own_block].data};
}

template <class... Operands>
__device__ void require_uniform(Operands... operands) {
  __syncwarp();
  require(((__match_any_sync(~0U, operands) == ~0U) && ...), "the lanes of a warp differ in an operand");
}

__device__ __noinline__ void note_copy(Shared to, int bytes, Shared barrier) {
  require_uniform(to, bytes, barrier);
  const Access access = order().copy(barrier);
  for (int at = lane() * Order::kPieceBytes; at < bytes; at += 32 * Order::kPieceBytes) {
    order().history_of(to + at).write(access);
  }
  __threadfence_block();
  __syncwarp();
}

/// Leaves junk in the padding. The barrier counts the packed bytes.
__device__ inline void copy_padded(Shared to, const cuda::blackwell::TensorMap& map, int3 at, Shared barrier) {
  const auto& [base, size, row_stride, count, step] = map.matrices;
  const int group_bytes = 2 * map.box.padded_bits;
  require(at.x % 128 == 0, "a box of padded codes starts within 128 of them");
  for (int i = lane(); i < map.box.rows * 8; i += 32) {
    const std::int64_t row = at.y + i / 8;
    const std::int64_t first = std::int64_t{at.x / 16 + i % 8} * group_bytes;
    std::array<std::uint32_t, 4> words{0, 0, 0, 0xDEADBEEF};
    if (row < size.rows && first < size.row_bytes && at.z < count) {
      const auto* from = reinterpret_cast<const std::uint32_t*>(static_cast<const char*>(base) + at.z * step +
                                                                row * row_stride + first);
      words = {from[0], from[1], group_bytes == 12 ? from[2] : 0, words[3]};
    }
    if (group_bytes == 8) words[2] = words[3];
    cuda::ptx::store_shared_16(swizzled(to + 16 * i, 128), __builtin_bit_cast(uint4, words));
  }
  __threadfence_block();
  __syncwarp();
  if (lane() != 0) return;
  asm volatile("mbarrier.complete_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier),
               "r"(map.box.rows * 8 * group_bytes)
               : "memory");
}

__device__ __noinline__ void note_read(Shared from) { order().history_of(from).read(order().ordinary()); }

}  // namespace
}  // namespace blockscale::model

namespace blockscale::cuda::isa {
namespace {

using ptx::Shared;

struct Barriers {
  __device__ static void init(Shared barrier, int arrivals) {
    model::order().init_barrier(barrier);
    ptx::barrier_init(barrier, arrivals);
  }

  __device__ __noinline__ static void wait(Shared barrier, std::uint32_t parity) {
    model::require_uniform(barrier, parity);
    model::order().wait(barrier, parity);
  }

  __device__ __noinline__ static void arrive(Shared barrier) {
    model::order().publish(barrier, false);
    WarpBarriers::arrive(barrier);
  }
};

__device__ inline void begin_kernel() {
  model::require(blockDim.x <= 32 * model::kWarps, "a block has more warps than the model");
  if (threadIdx.x == 0) {
    int index = static_cast<int>(blockIdx.x % model::kResidentBlocks);
    while (atomicExch(&model::blocks[index].is_taken, 1) != 0) index = (index + 1) % model::kResidentBlocks;
    __threadfence();
    model::own_block = index;
  }
  __syncthreads();
  auto* const state = reinterpret_cast<uint4*>(&model::blocks[model::own_block].state);
  for (unsigned i = threadIdx.x; i < sizeof(model::Block::Cleared) / sizeof(uint4); i += blockDim.x) state[i] = {};
  __syncthreads();
  model::order().begin();
  __syncwarp();
}

__device__ inline void end_kernel() {
  __threadfence();
  __syncthreads();
  if (threadIdx.x != 0) return;
  model::Block& block = model::blocks[model::own_block];
  model::require(block.state.tensor.columns == 0, "tensor memory is never freed");
  atomicExch(&block.is_taken, 0);
}

// The model's own functions need registers in every warp.
template <int Registers>
__device__ void grow_registers() {}
template <int Registers>
__device__ void shrink_registers() {}

__device__ inline void sync_block() { model::order().sync_block(); }

__device__ inline void arrive_expecting(Shared barrier, int bytes) {
  model::require_uniform(barrier, bytes);
  model::order().publish(barrier, false);
  if (model::lane() == 0) ptx::barrier_arrive_expecting(barrier, bytes);
  __syncwarp();
}

__device__ inline void copy_bytes(Shared to, const void* from, int bytes, Shared barrier) {
  model::note_copy(to, bytes, barrier);
  if (model::lane() == 0) ptx::tma_copy(to, from, bytes, barrier, ptx::Eviction::normal);
  __syncwarp();
}

__device__ inline void copy_box(Shared to, const blackwell::TensorMap& map, int3 at, Shared barrier) {
  model::require(to % (8 * map.box.row_bytes) == 0, "a box starts within a period of its swizzle");
  model::note_copy(to, map.box.rows * map.box.row_bytes, barrier);
  if (map.box.padded_bits != 0) {
    model::copy_padded(to, map, at, barrier);
  } else if (model::lane() == 0) {
    ptx::tma_copy_box(to, map.of_bytes, at, barrier, ptx::Eviction::normal);
  }
  __syncwarp();
}

__device__ inline std::uint32_t load_word(Shared from) {
  model::note_read(from);
  return ptx::load_shared<4>(from);
}

__device__ inline void store_words(Shared to, uint4 words) {
  model::order().history_of(to).write(model::order().ordinary());
  ptx::store_shared_16(to, words);
}

template <int Bits>
__device__ __noinline__ uint4 load_matrices(Shared row) {
  model::note_read(row);
  __syncwarp();
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(row)
               : "memory");
  if constexpr (Bits == 8) return v;
  const auto widen = [](std::uint32_t loaded) { return model::widen_padded(loaded, Bits); };
  return {widen(v.x), widen(v.y), widen(v.z), widen(v.w)};
}

template <MmaKind Kind, Element A, Element B>
__device__ void warp_mma(float4& d, uint4 a, uint2 b, std::uint32_t a_scales, std::uint32_t b_scales,
                         std::uint16_t byte) {
  d = model::multiply_in_warp<Kind>(A, B, {{a.x, a.y, a.z, a.w}, {b.x, b.y}, a_scales, b_scales, byte}, d);
}

__device__ inline void allocate(Shared result, std::uint32_t columns) {
  model::require_uniform(result, columns);
  model::tensor_memory().allocate(result, static_cast<int>(columns));
}

__device__ inline void deallocate(std::uint32_t address, std::uint32_t columns) {
  model::require_uniform(address, columns);
  model::tensor_memory().deallocate(address, static_cast<int>(columns));
}

__device__ inline void fence_before_sync() { model::order().fence_before_sync(); }
__device__ inline void fence_after_sync() { model::order().fence_after_sync(); }

__device__ __noinline__ void copy_scales(std::uint32_t to, std::uint64_t from) {
  model::require_uniform(to, from);
  model::tensor_memory().copy_scales(to, {from});
}

template <MmaKind Kind>
__device__ __noinline__ void tensor_mma(std::uint32_t d, std::uint64_t a, std::uint64_t b, std::uint32_t instruction,
                                        std::uint32_t a_scales, std::uint32_t b_scales, bool adds) {
  model::require_uniform(d, a, b, instruction, a_scales, b_scales, adds ? 1 : 0);
  model::tensor_memory().multiply<Kind>(d, {a}, {b}, {instruction}, a_scales, b_scales, adds);
}

__device__ inline void commit(Shared barrier) {
  model::require_uniform(barrier);
  model::order().publish(barrier, true);
  WarpBarriers::arrive(barrier);
}

__device__ inline std::array<float, 16> load_columns(std::uint32_t address) {
  model::require_uniform(address);
  return model::tensor_memory().load(address);
}

}  // namespace
}  // namespace blockscale::cuda::isa
