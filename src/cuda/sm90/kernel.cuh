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
  static constexpr bool kBlockScales = kFp8 || plan::decodes_fp8_blocks(S);
  static_assert(kBlockScales || kScaleBytes == DecoderOf<S>::kScaleBytes * kStageK / kRun * kTileRows);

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

  [[nodiscard]] __device__ ptx::Shared weight_barriers() const { return start + kSharedBytes - kBarrierBytes; }
  [[nodiscard]] __device__ ptx::Shared token_terms() const { return weight_barriers() - kTermBytes; }
  [[nodiscard]] __device__ ptx::Shared token_barriers() const { return weight_barriers() + kRingBarrierBytes; }

  [[nodiscard]] __device__ Ring tokens() const {
    constexpr SchemeTraits kTraits = traits_of(S);
    if (kTraits.one_ring) return weights().shifted(SharedLayout::weight_slot_bytes(kTraits));
    return {token_barriers(), start, layout.token_slot_bytes(kTraits), layout.token_slots};
  }

  [[nodiscard]] __device__ Ring weights() const {
    constexpr SchemeTraits kTraits = traits_of(S);
    constexpr int kBytes = SharedLayout::weight_slot_bytes(kTraits);
    if (kTraits.one_ring)
      return {weight_barriers(), start, kBytes + layout.token_slot_bytes(kTraits), layout.weight_slots};
    return {weight_barriers(), start + layout.codes_offset(kTraits), kBytes, layout.weight_slots};
  }

  /// The barriers of one warp are set up one after another, and slowly, so each warp takes one slot.
  __device__ void init(int warp) const {
    static_assert(2 * kMaxSlots == kThreads / 32);
    constexpr SchemeTraits kTraits = traits_of(S);
    constexpr int kWeightFillers = 1 + (kTraits.scale_bytes != 0 ? kScaleWarps : 0) + (kTraits.one_ring ? 1 : 0);
    if (!ptx::elect_one()) return;
    Ring::init_slot(weight_barriers(), warp, warp < kMaxSlots ? kWeightFillers : 1, kMultiplierWarps);
    ptx::fence_barrier_init();
  }
};

template <Scheme S>
__device__ __forceinline__ void load_tokens(const typename Config<S>::Arguments& params, plan::TileWalk walk,
                                            Ring ring) {
  if constexpr (Config<S>::kFp8) {
    do {
      const Tile tile(params, walk);
      const GroupParams& group = tile.group;
      // These are rows of b. L2 must keep them if several tiles read them.
      const ptx::Eviction eviction = group.tiling.bands > 1 ? ptx::Eviction::normal : kWeightEviction;
      const CodeLoader<kStageK, kFp8Box, kMaxTokens> loader{group.product.a, params.token_maps[walk.group()],
                                                            group.token_transport, tile.tokens, eviction};
      loader.load(tile, ring);
    } while (walk.advance());
  } else {
    do {
      load_expanded_tokens(Tile(params, walk, true), ring);
    } while (walk.advance());
  }
  // Whoever waits for this launch must thereby have waited for the pass's earlier ones.
  if (params.continues_pass && blockIdx.x == 0) ptx::wait_for_previous_kernel();
}

template <Scheme S>
__device__ __forceinline__ void load_codes(const Params& params, plan::TileWalk walk, Ring ring) {
  constexpr ptx::Eviction kEviction = Config<S>::kFp8 ? ptx::Eviction::normal : kWeightEviction;
  do {
    const Tile tile(params, walk);
    const GroupParams& group = tile.group;
    const CodeLoader<Config<S>::kRowBytes, kTileRows, kTileRows> loader{group.product.b, params.code_maps[walk.group()],
                                                                        group.code_transport, tile.weights, kEviction};
    loader.load(tile, ring);
  } while (walk.advance());
}

template <Scheme S>
__device__ __forceinline__ void load_scales(const Params& params, plan::TileWalk walk, Ring ring) {
  constexpr int kPlace = kTileRows * Config<S>::kRowBytes;
  do {
    const Tile tile(params, walk);
    if constexpr (Config<S>::kBlockScales) {
      load_block_scales<Config<S>::kFp8, S == Scheme::fp8_row_blocks>(tile, ring);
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
  std::uint32_t strain = 0;
  do {
    strain =
        max(strain, multiply_tile<S>(Tile(params, walk), weights, tokens, params.cluster, shared, rings.token_terms()));
  } while (walk.advance());
  // Within that loop, repairs would keep the compiler from holding the rings' state in uniform registers.
  if constexpr (plan::may_need_repair(S)) {
    if (!params.has_token_flags && __any_sync(~0U, strain >= kTooLarge) == 0) return;
    plan::TileWalk again(params.schedule, static_cast<int>(ptx::opaque(block)));
    do {
      repair_tile(Tile(params, again), strain >= kTooLarge, params.cluster);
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
  const int warp = __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);  // tells the compiler that it is uniform
  // Or the compiler finds this address anew in each stage, which is slow.
  const ptx::Shared start = __shfl_sync(~0U, ptx::opaque(ptx::shared_address(shared_memory)), 0);
  const Rings<S> rings{start, params.layouts[params.schedule.team_of_block[block]]};
  rings.init(warp);
  __syncthreads();
  if (params.ends_pass || params.continues_pass) ptx::allow_next_kernel();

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
