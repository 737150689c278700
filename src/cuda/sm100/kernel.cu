// The product on tcgen05. One warp copies each stage's scales to tensor memory and starts its multiplications. Four
// store a tile from one accumulator while the next is summed in the other.
//
//     columns  0..127         128..255       256..271  272..287  ...
//              accumulator 0  accumulator 1  slot 0    slot 1          a slot: 8 for weights' scales, 8 for tokens'
#include "cuda/blackwell/loader.cuh"
#include "cuda/blackwell/store.cuh"
#include "cuda/sm100/descriptors.hpp"

namespace blockscale::cuda::sm100 {
namespace {

using namespace blackwell;

constexpr Limits kLimits = limits_of(Backend::sm100);
constexpr int kMultiplier = kLimits.storing_warps;  // the warp after those

constexpr int kColumns = 512;
constexpr int kAccumulators = 2;
constexpr int kAccumulatorColumns = 128;
constexpr int kAtomColumns = 4;
constexpr int kOperandColumns = 2 * kAtomColumns;
constexpr int kScalesAt = kAccumulators * kAccumulatorColumns;
static_assert(kScalesAt + kMaxSlots * 2 * kOperandColumns <= kColumns);

// After the barriers of the stages.
constexpr int kAccumulatorBarriersAt = kMaxSlots * Stages::kBarrierBytesPerSlot;
constexpr int kAddressAt = kAccumulatorBarriersAt + kAccumulators * Stages::kBarrierBytesPerSlot;
static_assert(kAddressAt + 4 <= Limits::kBarrierBytes);

/// A ring whose slots are in tensor memory.
using Accumulators = RingOf<isa::Barriers>;

template <Mma M>
__device__ __forceinline__ void multiply(const Params& params, Stages stages, Accumulators sums, std::uint32_t memory) {
  constexpr int kRowBytes = row_bytes_of(M);
  constexpr int kSteps = kRowBytes / 32;
  const Slot& slot = params.plan.slot;
  for_each_tile(params, [&](const Tile& tile) BLOCKSCALE_INLINE_LAMBDA {
    const Product& product = params.groups[tile.group].product;
    const std::uint32_t instruction = describe_mma(kind_of(M), element_of(product.b.kind), element_of(product.a.kind),
                                                   round_up(tile.tokens.count, kChunk));
    sums.wait_released();
    for (int stage = tile.first_stage; stage < tile.end_stage; ++stage) {
      // Each slot has columns of its own, so no copy overwrites what an unfinished multiplication reads.
      const std::uint32_t weight_scales = memory + kScalesAt + stages.index() * 2 * kOperandColumns;
      const std::uint32_t token_scales = weight_scales + kOperandColumns;
      stages.wait_filled();
      isa::fence_after_sync();
#pragma unroll
      for (int atom = 0; atom < atoms_of(M); ++atom) {
        const ptx::Shared from = stages.slot() + atom * Interleaved::kAtomBytes;
        isa::copy_scales(weight_scales + atom * kAtomColumns, describe_scales(from + slot.weight_scales_at));
        isa::copy_scales(token_scales + atom * kAtomColumns, describe_scales(from + slot.token_scales_at));
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int block = step * 4 * atoms_of(M) / kSteps;
        const int column = block / 4 * kAtomColumns;
        const ptx::Shared codes = stages.slot() + 32 * step;
        isa::tensor_mma<kind_of(M)>(sums.slot(), describe_codes(codes, kRowBytes),
                                    describe_codes(codes + slot.tokens_at, kRowBytes),
                                    instruction | from_scale_byte(block % 4), weight_scales + column,
                                    token_scales + column, step > 0 || stage > tile.first_stage);
      }
      isa::commit(stages.released());
      stages.advance();
    }
    isa::commit(sums.filled());
    sums.advance();
  });
}

/// A warp can read only the quarter of the lanes that has its number.
__device__ __forceinline__ void store(const Params& params, Accumulators sums, int quarter, ptx::Shared staging) {
  for_each_tile(params, [&](const Tile& tile) BLOCKSCALE_INLINE_LAMBDA {
    const QuarterStore own(params, tile, quarter, staging);
    sums.wait_filled();
    isa::fence_after_sync();
#pragma unroll 1
    for (int token = 0; token < tile.tokens.count && own.has_rows(); token += kChunk) {
      own.store(token, isa::load_columns(sums.slot() + (32 * quarter << 16) + token));
    }
    isa::fence_before_sync();
    sums.release();
    sums.advance();
  });
}

__global__ __launch_bounds__(32 * warps_of(Backend::sm100), 1) void tcgen_gemm(const __grid_constant__ Params params) {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): dynamic shared memory has no other spelling
  extern __shared__ __align__(1024) std::byte shared_memory[];
  const ptx::Shared start = ptx::shared_address(shared_memory);
  const ptx::Shared barriers = start + kLimits.barriers_at();
  const int warp = __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);  // tells the compiler that it is uniform

  isa::begin_kernel();
  if (threadIdx.x < kMaxSlots) Stages::init_slot(barriers, threadIdx.x, kFillingWarps, 1);
  if (threadIdx.x < kAccumulators) {
    Accumulators::init_slot(barriers + kAccumulatorBarriersAt, threadIdx.x, 1, kLimits.storing_warps);
  }
  ptx::fence_barrier_init();
  // It cannot keep the previous kernel waiting: the size of its shared memory leaves this block alone here.
  if (warp == kMultiplier) isa::allocate(barriers + kAddressAt, kColumns);
  isa::fence_before_sync();
  isa::sync_block();
  isa::fence_after_sync();
  const std::uint32_t memory = isa::load_word(barriers + kAddressAt);
  const Stages stages(barriers, start, params.plan.slot.bytes, params.plan.slots);
  const Accumulators sums(barriers + kAccumulatorBarriersAt, memory, kAccumulatorColumns, kAccumulators);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  if (warp < kMultiplier) {
    store(params, sums, warp, start + kLimits.staging_at() + warp * Limits::kStagingBytes);
  } else if (warp > kMultiplier) {
    load(params, stages, warp - kMultiplier - 1);
  } else if (params.mma == Mma::nvfp4) {
    multiply<Mma::nvfp4>(params, stages, sums, memory);
  } else if (params.mma == Mma::mxfp4) {
    multiply<Mma::mxfp4>(params, stages, sums, memory);
  } else {
    multiply<Mma::mixed>(params, stages, sums, memory);
  }

  isa::fence_before_sync();
  isa::sync_block();
  isa::fence_after_sync();
  if (warp == kMultiplier) isa::deallocate(memory, kColumns);
  isa::end_kernel();
}

}  // namespace
}  // namespace blockscale::cuda::sm100

const void* blockscale::cuda::blackwell::sm100_kernel() { return reinterpret_cast<const void*>(sm100::tcgen_gemm); }
