// The wide product on Hopper: one persistent block a multiprocessor, with three warpgroups and two rings.
//
//   loaders --> weights ring (packed, as given) --> multipliers: registers, wgmma --> output
//           \-> tokens ring (16-bit, from the workspace; or FP8, as given) --/
//
// A block waits only for those of its cluster, so the kernel ends however few of them are resident at a time.
#pragma once

#include "cuda/sm90/multiplier.cuh"
#include "cuda/sm90/scale_loader.cuh"

namespace blockscale::cuda::sm90 {

enum Warp : std::uint8_t { kTokenWarp, kCodeWarp, kFirstScaleWarp };
static_assert(kFirstScaleWarp + kScaleWarps == kLoaderWarps);

template <Scheme S>
struct Config {
  static constexpr bool kFp8 = plan::uses_fp8_cores(S);
  using Arguments = std::conditional_t<kFp8, Fp8Params, Params>;
  static constexpr int kRowBytes = traits_of(S).row_bytes;
  static constexpr int kScaleBytes = traits_of(S).scale_bytes;
  static_assert(kRowBytes == DecoderOf<S>::kBits * kStageK / 8);
  static_assert(kFp8 || kScaleBytes == DecoderOf<S>::kScaleBytes * kStageK / kRun * kTileRows);

  // With an expansion, less than the block could have, so that it starts beside a block of that kernel.
  static constexpr int kLaunchRegisters = kFp8 ? 168 : 152;
  static constexpr int kLoaderRegisters = 40;
  static constexpr int kMultiplierRegisters = (3 * kLaunchRegisters - kLoaderRegisters) / 2;
};

inline constexpr int kRingBarrierBytes = kMaxSlots * Ring::kBarrierBytesPerSlot;
static_assert(2 * kRingBarrierBytes <= kBarrierBytes);

/// Finds the rings in a block's shared memory.
template <Scheme S>
struct Rings {
  ptx::Shared start;
  const SharedLayout& layout;

  [[nodiscard]] __device__ ptx::Shared token_barriers() const { return start + kSharedBytes - kBarrierBytes; }
  [[nodiscard]] __device__ ptx::Shared weight_barriers() const { return token_barriers() + kRingBarrierBytes; }

  [[nodiscard]] __device__ Ring tokens() const {
    constexpr SchemeTraits kTraits = traits_of(S);
    return {token_barriers(), start, layout.token_slot_bytes(kTraits), layout.token_slots};
  }

  [[nodiscard]] __device__ Ring weights() const {
    constexpr SchemeTraits kTraits = traits_of(S);
    return {weight_barriers(), start + layout.codes_offset(kTraits), SharedLayout::weight_slot_bytes(kTraits),
            layout.weight_slots};
  }
};

/// An expansion kernel lets this one start only after the stream's earlier work, so then only the tokens need waiting
/// for. Without one, every warp waits.
template <Scheme S>
__device__ __forceinline__ void wait_for_inputs(const Params& params, const plan::TileWalk& walk, bool reads_tokens) {
  // Reading the tile's arguments is slow the first time, so the condition has them read before the wait.
  if ((Config<S>::kFp8 || reads_tokens) && !params.continues_pass && Tile(params, walk).tokens.count > 0) {
    ptx::wait_for_previous_kernel();
  }
}

template <Scheme S>
__device__ __forceinline__ void load_tokens(const typename Config<S>::Arguments& params, plan::TileWalk walk,
                                            Ring ring) {
  if constexpr (Config<S>::kFp8) {
    if (params.groups[walk.group()].token_transport == Transport::tma)
      ptx::prefetch_map(params.token_maps[walk.group()]);
  }
  wait_for_inputs<S>(params, walk, true);
  ptx::allow_next_kernel();
  do {
    const Tile tile(params, walk);
    const GroupParams& group = tile.group;
    if constexpr (Config<S>::kFp8) {
      CodeLoader<kStageK>{group.product.a,       params.token_maps[walk.group()],
                          group.token_transport, tile.tokens,
                          group.tiling.tokens,   ptx::Eviction::normal}
          .load(tile, ring);
    } else {
      load_expanded_tokens(tile, ring);
    }
  } while (walk.advance());
  // Whoever waits for this launch must thereby have waited for the pass's earlier ones.
  if (params.continues_pass && blockIdx.x == 0) ptx::wait_for_previous_kernel();
}

template <Scheme S>
__device__ __forceinline__ void load_codes(const Params& params, plan::TileWalk walk, Ring ring) {
  const auto loader = [&](const Tile& tile) {
    return CodeLoader<Config<S>::kRowBytes>{
        tile.group.product.b, params.code_maps[walk.group()], tile.group.code_transport, tile.weights, kTileRows,
        kWeightEviction};
  };
  if constexpr (Config<S>::kFp8) {
    constexpr int kEarlyStages = 8;  // L2 may fetch weights even while the kernel before this one still writes them
    const Tile first(params, walk);
    loader(first).prefetch(first, kEarlyStages);
  }
  wait_for_inputs<S>(params, walk, false);
  do {
    const Tile tile(params, walk);
    loader(tile).load(tile, ring);
  } while (walk.advance());
}

template <Scheme S>
__device__ __forceinline__ void load_scales(const Params& params, plan::TileWalk walk, Ring ring) {
  constexpr int kPlace = kTileRows * Config<S>::kRowBytes;
  wait_for_inputs<S>(params, walk, false);
  do {
    const Tile tile(params, walk);
    if constexpr (Config<S>::kFp8) {
      load_block_scales<S == Scheme::fp8_row_blocks>(tile, kPlace, ring);
    } else {
      ScaleByteLoader<Config<S>::kScaleBytes / kTileRows>(tile, kPlace).load(ring);
    }
  } while (walk.advance());
}

template <Scheme S>
__device__ __forceinline__ void multiply(const Params& params, int block, const Rings<S>& rings, void* shared) {
  plan::TileWalk walk(params.schedule, block);
  Ring weights = rings.weights();
  Ring tokens = rings.tokens();
  wait_for_inputs<S>(params, walk, false);
  std::uint32_t strain = 0;
  do {
    strain = max(strain, multiply_tile<S>(Tile(params, walk), weights, tokens, params.cluster, shared));
  } while (walk.advance());
  // Within that loop, repairs would keep the compiler from holding the rings' state in uniform registers.
  if constexpr (plan::may_need_repair(S)) {
    plan::TileWalk again(params.schedule, static_cast<int>(ptx::opaque(block)));
    do {
      repair_tile(Tile(params, again), strain >= kTooLarge);
    } while (again.advance());
  }
}

template <Scheme S>
__global__ __maxnreg__(Config<S>::kLaunchRegisters) void wide_gemm(const __grid_constant__
                                                                   typename Config<S>::Arguments params) {
  constexpr bool kHasScales = Config<S>::kScaleBytes != 0;
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): dynamic shared memory has no other spelling
  extern __shared__ __align__(1024) std::uint8_t shared_memory[];
  const int block = static_cast<int>(ptx::cluster_in_grid());
  const Rings<S> rings{ptx::shared_address(shared_memory), params.layouts[params.schedule.team_of_block[block]]};
  if (threadIdx.x < kMaxSlots) {
    Ring::init_slot(rings.token_barriers(), threadIdx.x, 1, kMultiplierWarps);
    Ring::init_slot(rings.weight_barriers(), threadIdx.x, kHasScales ? 1 + kScaleWarps : 1, kMultiplierWarps);
    ptx::fence_async_proxy();
  }
  __syncthreads();
  if (params.ends_pass) ptx::allow_next_kernel();

  const int warp = __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);  // tells the compiler that it is uniform
  if (warp < kLoaderWarps) {
    ptx::shrink_registers<Config<S>::kLoaderRegisters>();
    const plan::TileWalk walk(params.schedule, block);
    if (warp == kTokenWarp) {
      load_tokens<S>(params, walk, rings.tokens());
    } else if (warp == kCodeWarp) {
      load_codes<S>(params, walk, rings.weights());
    } else if constexpr (kHasScales) {
      load_scales<S>(params, walk, rings.weights());
    }
  } else {
    ptx::grow_registers<Config<S>::kMultiplierRegisters>();
    multiply<S>(params, block, rings, shared_memory);
  }
}

template <Scheme S>
const void* kernel() {
  return reinterpret_cast<const void*>(wide_gemm<S>);
}

}  // namespace blockscale::cuda::sm90
