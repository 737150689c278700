// The grouped product on Hopper: one persistent block a multiprocessor, with three warpgroups and two rings.
//
//   loaders --> weights ring (packed, as given) --> multipliers: decode in registers, wgmma --> output
//           \-> tokens ring (FP16, from the workspace) --/
//
// Blocks never wait for one another, so the kernel ends however few of them are resident at a time.
#include "cuda/common/runtime.hpp"
#include "cuda/sm90/loader.cuh"
#include "cuda/sm90/multiplier.cuh"

namespace blockscale::cuda::sm90 {
namespace {

enum Warp : std::uint8_t { kTokenWarp, kCodeWarp, kFirstScaleWarp, kLoaderWarps = kFirstScaleWarp + kScaleWarps };
constexpr int kThreads = 32 * (kLoaderWarps + kMultiplierWarps);

// Less than the block could have, so that it starts beside a block of the expansion kernel.
constexpr int kLaunchRegisters = 152;
constexpr int kLoaderRegisters = 40;
constexpr int kMultiplierRegisters = 208;
static_assert(kLoaderWarps * kLoaderRegisters + kMultiplierWarps * kMultiplierRegisters ==
              kThreads / 32 * kLaunchRegisters);

constexpr int kRingBarrierBytes = kMaxSlots * Ring::kBarrierBytesPerSlot;
static_assert(2 * kRingBarrierBytes <= kBarrierBytes);

__global__ __maxnreg__(kLaunchRegisters) void grouped_nvfp4(const __grid_constant__ Params params) {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): dynamic shared memory has no other spelling
  extern __shared__ __align__(128) std::uint8_t shared_memory[];
  const ptx::Shared token_barriers = ptx::shared_address(shared_memory);
  const ptx::Shared weight_barriers = token_barriers + kRingBarrierBytes;
  const SharedLayout& layout = params.layouts[params.schedule.team_of_block[blockIdx.x]];
  const auto token_ring = [&] {
    return Ring(token_barriers, token_barriers + kBarrierBytes, layout.token_slot_bytes(), layout.token_slots);
  };
  const auto weight_ring = [&] {
    return Ring(weight_barriers, token_barriers + layout.weights_offset(), layout.weight_slot_bytes(),
                layout.weight_slots);
  };

  if (threadIdx.x < kMaxSlots) {
    Ring::init_slot(token_barriers, threadIdx.x, 1, kMultiplierWarps);
    Ring::init_slot(weight_barriers, threadIdx.x, 1 + kScaleWarps, kMultiplierWarps);
    ptx::fence_async_proxy();
  }
  __syncthreads();
  if (params.ends_pass) ptx::allow_next_kernel();

  // The expansion kernel let this one start only after the stream's earlier work, so only the tokens need waiting for.
  const int warp = __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);  // tells the compiler that it is uniform
  if (warp < kLoaderWarps) {
    ptx::shrink_registers<kLoaderRegisters>();
    plan::TileWalk walk(params.schedule, static_cast<int>(blockIdx.x));
    if (warp == kTokenWarp) {
      Ring tokens = token_ring();
      // Reading the tile's arguments is slow the first time, so the condition has them read before the wait.
      if (!params.continues_pass && Tile(params, walk).tokens.count > 0) ptx::wait_for_previous_kernel();
      ptx::allow_next_kernel();
      do {
        load_tokens(Tile(params, walk), tokens);
      } while (walk.advance());
      // Whoever waits for this launch must thereby have waited for the pass's earlier ones.
      if (params.continues_pass && blockIdx.x == 0) ptx::wait_for_previous_kernel();
    } else {
      Ring weights = weight_ring();
      do {
        const Tile tile(params, walk);
        warp == kCodeWarp ? load_codes(tile, params.code_maps[walk.group()], weights)
                          : load_scales(tile, warp - kFirstScaleWarp, weights);
      } while (walk.advance());
    }
  } else {
    ptx::grow_registers<kMultiplierRegisters>();
    plan::TileWalk walk(params.schedule, static_cast<int>(blockIdx.x));
    Ring weights = weight_ring();
    Ring tokens = token_ring();
    do {
      multiply_tile(Tile(params, walk), weights, tokens);
    } while (walk.advance());
  }
}

}  // namespace

cudaError_t configure_kernel() {
  return cudaFuncSetAttribute(grouped_nvfp4, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
}

void launch_kernel(const Params& params, cudaStream_t stream) {
  launch_dependent(reinterpret_cast<const void*>(grouped_nvfp4), {params.schedule.block_count, kThreads, kSharedBytes},
                   &params, stream);
}

}  // namespace blockscale::cuda::sm90
