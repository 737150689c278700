// The wide product on Hopper: one persistent block a multiprocessor, with three warpgroups and two rings. For a few
// tokens a fourth warpgroup may take the place of their loader, and of their expansion.
//
//   loaders --> weights ring (packed, as given) --> multipliers: registers, wgmma --> output
//           \-> tokens ring (16-bit from the workspace, or as given) -------/
//
// A block waits only for those of its cluster, so the kernel ends however few of them are resident at a time.
#pragma once

#include "cuda/sm90/fillers.cuh"
#include "cuda/sm90/multiplier.cuh"

namespace blockscale::cuda::sm90 {

/// Whether there are experts. The main loops have no register for that, so it is asked anew for each tile.
template <bool Possible>
struct HasExperts {
  const Params& params;

  __device__ explicit operator bool() const {
    return Possible && __any_sync(~0U, ptx::opaque(params.expert_count) != 0) != 0;
  }
};

template <Scheme S, bool Converts>
__device__ __forceinline__ void multiply(const Params& params, int block, ptx::Shared start) {
  const bool routed = !Converts && Config<S>::has_experts(params);
  if (routed) ExpertSchedule<S>(params).make();
  const Rings<S> rings = rings_of<S>(params, block, routed, __reduce_max_sync(~0U, start));  // so it stays uniform
  ptx::grow_registers<Registers<S, Converts>::kMultiplier>();
  Ring weights = rings.weights();
  Ring tokens = rings.tokens();
  std::uint32_t strain = 0;
  constexpr bool kTakesTurns = !Converts && !Config<S>::kExchanged;
  static_assert(!Converts || round_up(plan::kNarrowTokens, traits_of(S).width_step) < Turn::kFewestTokens);
  if constexpr (kTakesTurns) Turn(multiplier_thread()).open();
  constexpr bool kMayHaveExperts = !Converts && Config<S>::kMayHaveExperts;
  for_each_tile<S>(params, block, HasExperts<kMayHaveExperts>{params}, Converts,
                   [&](const Tile& tile) BLOCKSCALE_INLINE_LAMBDA {
                     strain = max(strain, multiply_tile<S, Converts>(tile, weights, tokens));
                   });
  if constexpr (kTakesTurns) Turn(multiplier_thread()).close();
  if constexpr (Config<S>::kExchanged) BufferedStore::wait();
  // Within that loop, repairs would keep the compiler from holding the rings' state in uniform registers.
  if constexpr (plan::may_need_repair(S)) {
    const bool strained = ptx::sync_threads_or<kMultipliers>(strain >= kTooLarge);  // it also orders the stores
    if (!*shared_at<bool>(kFlaggedPlace) && !strained) return;
    const bool all_tokens = Converts && ptx::sync_threads_or<kMultipliers>(strain == kUnfitTokens);
    for_each_tile<S>(params, static_cast<int>(ptx::opaque(block)), routed, false,
                     [&](const Tile& tile)
                         BLOCKSCALE_INLINE_LAMBDA { repair_tile<Converts>(tile, strained, all_tokens); });
  }
}

/// If it `Converts`, its tiles are narrow, and it has a fourth warpgroup.
template <Scheme S, bool Converts>
__global__ __maxnreg__((Registers<S, Converts>::kAtLaunch)) void wide_gemm(
    const __grid_constant__ Arguments<maps_of(S)> params) {
  const int block = static_cast<int>(ptx::cluster_in_grid());
  const int warp = __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);  // tells the compiler that it is uniform
  // Or the compiler finds this address anew in each stage, which is slow.
  const ptx::Shared start = __shfl_sync(~0U, ptx::opaque(ptx::shared_address(shared_memory)), 0);
  const bool is_converter = Converts && warp >= kThreads / 32;
  if (!is_converter) Rings<S>::init(params, start, warp, Converts);
  const bool routed = !Converts && Config<S>::has_experts(params);
  if (!routed) __syncthreads();  // with experts, the wait for their schedule serves
  if (params.continues_pass && !params.ends_pass) ptx::allow_next_kernel();

  if (is_converter) return convert<S>(params, block, warp - kThreads / 32, start);
  if (warp >= kLoaderWarps) return multiply<S, Converts>(params, block, start);
  if (warp == kLoaderWarps - 1 && !routed) prefetch_opening<S>(params, params.openings[block]);
  ptx::shrink_registers<Registers<S, Converts>::kLoader>();
  if (Converts) return load<S, Use::converting>(params, block, warp, start);
  !routed ? load<S, Use::groups>(params, block, warp, start) : load<S, Use::experts>(params, block, warp, start);
}

template <Scheme S>
const void* kernel(bool converts) {
  if (!converts) return reinterpret_cast<const void*>(wide_gemm<S, false>);
  if constexpr (plan::can_convert_in_ring(S)) return reinterpret_cast<const void*>(wide_gemm<S, true>);
  return nullptr;
}

}  // namespace blockscale::cuda::sm90
