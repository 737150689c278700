// The wide product on Hopper: one persistent block a multiprocessor, with three warpgroups and two rings. For a few
// tokens a fourth warpgroup may take the place of their loader, and of their expansion.
//
//   loaders --> weights ring (packed, as given) --> multipliers: registers, wgmma --> output
//           \-> tokens ring (16-bit from the workspace, or as given) -------/
//
// A block waits only for those of its cluster, so the kernel ends however few of them are resident at a time.
#pragma once

#include "cuda/sm90/converter.cuh"
#include "cuda/sm90/multiplier.cuh"
#include "cuda/sm90/scale_loader.cuh"

namespace blockscale::cuda::sm90 {

/// What a copy of the warps' code is for. A call's time includes that of fetching it, so each has only what it needs.
enum class Use : std::uint8_t { groups, experts, converting };

enum Warp : std::uint8_t { kTokenWarp, kCodeWarp, kFirstScaleWarp };
static_assert(kFirstScaleWarp + kScaleWarps == kLoaderWarps);

template <Scheme S>
struct Config {
  static constexpr bool kExchanged = plan::is_fp8_pair(S);
  static constexpr bool kInPlace = plan::reads_a_in_place(S);
  using Arguments = std::conditional_t<kInPlace, InPlaceParams, Params>;
  static constexpr int kDepth = traits_of(S).depth;
  static constexpr int kRowBytes = traits_of(S).row_bytes;
  static constexpr int kScaleBytes = traits_of(S).scale_bytes;
  static_assert(kRowBytes == DecoderOf<S>::kBits * kDepth * kStageK / 8);
  static constexpr bool kBlockScales = kExchanged || plan::decodes_fp8_blocks(S);
  static_assert(kBlockScales || plan::folds_scales(S) ||
                kScaleBytes == DecoderOf<S>::kScaleBytes * kStageK / kRun * kTileRows);

  __device__ static bool has_scale_warps(const Params& params) {
    return keeps_scale_bytes(S) ? params.has_scale_warps : kScaleBytes != 0;
  }

  /// An ordered scheme has none: their schedule would take the time that it saves.
  __device__ static bool has_experts(const Params& params) { return !plan::is_ordered(S) && params.expert_count != 0; }
};

/// Those of each thread.
template <Scheme S, bool Converts>
struct Registers {
  /// With an expansion, less than the block could have, so that it starts beside a block of that kernel.
  static constexpr int kAtLaunch = Converts ? 128 : Config<S>::kInPlace ? 168 : 152;
  static constexpr int kLoader = 40;
  static constexpr int kConverter = 104;
  static constexpr int kMultiplier = ((Converts ? 4 * kAtLaunch - kConverter : 3 * kAtLaunch) - kLoader) / 2;
};

/// Finds the rings in a block's shared memory.
template <Scheme S>
struct Rings {
  ptx::Shared start;
  const SharedLayout& layout;

  [[nodiscard]] __device__ ptx::Shared weight_barriers() const { return start + kBarrierPlace; }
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
  __device__ static void init(const Params& params, ptx::Shared start, int warp, int token_fillers) {
    static_assert(2 * kMaxSlots == kThreads / 32);
    const int weight_fillers =
        1 + (Config<S>::has_scale_warps(params) ? kScaleWarps : 0) + (traits_of(S).one_ring ? 1 : 0);
    if (!ptx::elect_one()) return;
    Ring::init_slot(start + kBarrierPlace, warp, warp < kMaxSlots ? weight_fillers : token_fillers, kMultiplierWarps);
    if (plan::may_need_repair(S)) *shared_at<bool>(kFlaggedPlace) = false;
    if (!Config<S>::kExchanged) Beginning::init();
    ptx::fence_barrier_init();
  }
};

template <Scheme S>
__device__ __forceinline__ void load_tokens_in_place(const CUtensorMap& map, const Tile& tile, Ring& ring) {
  // Those of an FP8 pair are rows of b, which L2 must keep only if several tiles read them.
  const ptx::Eviction eviction = Config<S>::kExchanged && !tile.shares_b ? kWeightEviction : ptx::Eviction::normal;
  const CodeLoader<traits_of(S).token_bytes, Config<S>::kDepth, true, token_box(S), kMaxTokens> loader{
      tile.group.product.a, tile.params.experts.a, map, tile.group.token_transport, tile.tokens, eviction};
  loader.template load<!Config<S>::kExchanged>(tile, ring, [&](int stage) {
    if (S != Scheme::mxfp4_fp8_blocks) return;
    const ptx::Shared after_codes = ring.slot() + round_up(tile.tokens.count, token_box(S)) * kStageK;
    copy_token_scales<32>(tile, stage, static_cast<int>(threadIdx.x % 32), after_codes);
    ptx::barrier_track_copies(ring.filled());
    __syncwarp();
  });
}

__device__ __forceinline__ void end_tokens() {
  // Any sooner, and the next kernel's first instructions would delay those of the multipliers.
  ptx::allow_next_kernel();
  // Whoever waits for this launch must thereby have waited for the earlier ones, even if no tile did.
  if (blockIdx.x == 0) ptx::wait_for_previous_kernel();
}

template <Scheme S, bool Routed>
__device__ __forceinline__ void load_tokens(const typename Config<S>::Arguments& params, int block, Ring ring) {
  for_each_tile<S>(params, block, Routed, true, [&](const Tile& tile) {
    if constexpr (Config<S>::kInPlace) {
      load_tokens_in_place<S>(params.token_maps[tile.group_index], tile, ring);
    } else {
      load_expanded_tokens<plan::may_need_repair(S)>(tile, ring);
    }
    hand_over_slots<Config<S>::kExchanged>(tile, ring);
  });
  end_tokens();
}

template <Scheme S, Use For>
__device__ __forceinline__ void load_codes(const Params& params, int block, Ring ring) {
  constexpr int kRowBytes = Config<S>::kRowBytes;
  constexpr ptx::Eviction kEviction = Config<S>::kExchanged ? ptx::Eviction::normal : kWeightEviction;
  for_each_tile<S>(params, block, For == Use::experts, For == Use::converting, [&](const Tile& tile) {
    const auto load = [&]<class Loader>(std::type_identity<Loader>, Rows rows, auto also) {
      Loader{tile.group.product.b,
             params.experts.b,
             params.code_maps[tile.group_index],
             tile.group.code_transport,
             rows,
             kEviction}
          .template load<(DecoderOf<S>::kBits < 8)>(tile, ring, also);
    };
    if (For == Use::experts && !Config<S>::kInPlace && tile.gate().half != 0) {
      load(std::type_identity<
               CodeLoader<kRowBytes, Config<S>::kDepth, swizzles_weights(S), kHalvesBox, kTileRows, true>>{},
           {tile.weights.first / 2, tile.weights.count / 2}, [](int) {});
    } else {
      const ScaleAtoms<keeps_scale_bytes(S) ? Config<S>::kScaleBytes / kTileRows : Interleaved::kBlocks> scales(tile);
      load(
          std::type_identity<CodeLoader<kRowBytes, Config<S>::kDepth, swizzles_weights(S), weight_box(S), kTileRows>>{},
          tile.weights, [&](int stage) {
            if (keeps_scale_bytes(S) && tile.group.copies_scales)
              scales.copy(stage, ring.slot() + kTileRows * kRowBytes, ring.filled());
          });
    }
    if (Config<S>::kExchanged) hand_over_slots<true>(tile, ring);
  });
}

template <Scheme S, Use For>
__device__ __forceinline__ void load_scales(const Params& params, int block, Ring ring) {
  for_each_tile<S>(params, block, For == Use::experts, For == Use::converting, [&](const Tile& tile) {
    if constexpr (Config<S>::kBlockScales) {
      load_block_scales<Config<S>::kExchanged, S == Scheme::fp8_row_blocks>(tile, ring);
    } else if constexpr (plan::folds_scales(S)) {
      load_folds<Config<S>::kDepth>(tile, ring);
    } else {
      ScaleByteLoader<Config<S>::kScaleBytes / kTileRows>(tile, kTileRows * Config<S>::kRowBytes)
          .template load<For == Use::experts && !Config<S>::kInPlace>(ring);
    }
    if (Config<S>::kExchanged) hand_over_slots<true>(tile, ring);
  });
}

/// With experts, it waits for their schedule, which also says how shared memory is laid out.
template <Scheme S>
__device__ __forceinline__ Rings<S> rings_of(const Params& params, int block, bool routed, ptx::Shared start) {
  if (!routed) return {start, params.openings[block].layout};
  ptx::sync_block<kThreads>();
  return {start, ExpertSchedule<S>(params).layout()};
}

template <Scheme S, Use For>
__device__ __forceinline__ void load(const typename Config<S>::Arguments& params, int block, int warp,
                                     ptx::Shared start) {
  const Rings<S> rings = rings_of<S>(params, block, For == Use::experts, start);
  if (warp == kTokenWarp) {
    if (For != Use::converting) load_tokens<S, For == Use::experts>(params, block, rings.tokens());
  } else if (warp == kCodeWarp) {
    load_codes<S, For>(params, block, rings.weights());
  } else if constexpr (Config<S>::kScaleBytes != 0) {
    if (Config<S>::has_scale_warps(params)) load_scales<S, For>(params, block, rings.weights());
  }
}

template <Scheme S>
__device__ __forceinline__ void convert(const Params& params, int block, int warp, ptx::Shared start) {
  ptx::shrink_registers<Registers<S, true>::kConverter>();
  Converter<plan::uses_fp16(S)> converter(warp, rings_of<S>(params, block, false, start).tokens());
  for_each_tile<S>(params, block, false, true,
                   [&](const Tile& tile) BLOCKSCALE_INLINE_LAMBDA { converter.fill(tile); });
  end_tokens();
}

template <Scheme S, bool Converts>
__device__ __forceinline__ void multiply(const Params& params, int block, ptx::Shared start) {
  const bool routed = !Converts && Config<S>::has_experts(params);
  if (routed) ExpertSchedule<S>(params).make();
  const Rings<S> rings = rings_of<S>(params, block, routed, __reduce_max_sync(~0U, start));  // so it stays uniform
  ptx::grow_registers<Registers<S, Converts>::kMultiplier>();
  Ring weights = rings.weights();
  Ring tokens = rings.tokens();
  std::uint32_t strain = 0;
  for_each_tile<S>(params, block, routed, Converts, [&](const Tile& tile) BLOCKSCALE_INLINE_LAMBDA {
    strain = max(strain, multiply_tile<S, Converts>(tile, weights, tokens));
  });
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
__global__ __maxnreg__((Registers<S, Converts>::kAtLaunch)) void wide_gemm(const __grid_constant__
                                                                           typename Config<S>::Arguments params) {
  const int block = static_cast<int>(ptx::cluster_in_grid());
  const int warp = __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);  // tells the compiler that it is uniform
  // Or the compiler finds this address anew in each stage, which is slow.
  const ptx::Shared start = __shfl_sync(~0U, ptx::opaque(ptx::shared_address(shared_memory)), 0);
  const bool is_converter = Converts && warp >= kThreads / 32;
  if (!is_converter) Rings<S>::init(params, start, warp, Converts ? kConvertersASlot : 1);
  __syncthreads();
  if (params.continues_pass && !params.ends_pass) ptx::allow_next_kernel();

  if (is_converter) return convert<S>(params, block, warp - kThreads / 32, start);
  if (warp >= kLoaderWarps) return multiply<S, Converts>(params, block, start);
  const bool routed = !Converts && Config<S>::has_experts(params);
  if (warp == kLoaderWarps - 1 && !routed) prefetch_opening<S>(params, params.openings[block]);
  ptx::shrink_registers<Registers<S, Converts>::kLoader>();
  if constexpr (keeps_scale_bytes(S) && !Config<S>::kInPlace && !Converts) {
    if (warp == kLoaderWarps - 1 && params.prefetches_bands) prefetch_band<Config<S>::kScaleBytes / kTileRows>(params);
  }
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
