// Which warp fills which ring, and with what.
#pragma once

#include "cuda/sm90/block.cuh"
#include "cuda/sm90/converter.cuh"

namespace blockscale::cuda::sm90 {

/// What a copy of the warps' code is for. A call's time includes that of fetching it, so each has only what it needs.
enum class Use : std::uint8_t { groups, experts, converting };

enum Warp : std::uint8_t { kTokenWarp, kCodeWarp, kFirstScaleWarp };
static_assert(kFirstScaleWarp + kScaleWarps == kLoaderWarps);

constexpr SlotShape token_shape(Scheme scheme) {
  const SchemeTraits traits = traits_of(scheme);
  return {traits.token_bytes, traits.depth, true, token_box(scheme), kMaxTokens, plan::is_ordered(scheme)};
}

constexpr SlotShape weight_shape(Scheme scheme, bool gated) {
  const SchemeTraits traits = traits_of(scheme);
  const int box_rows = gated ? kHalvesBox : weight_box(scheme);
  const bool prepared = scheme == Scheme::mxfp4_fp8;
  return {traits.row_bytes, traits.depth, swizzles_weights(scheme), box_rows, kTileRows, prepared, gated};
}

template <Scheme S>
__device__ __forceinline__ void load_tokens_in_place(const Tile& tile, Ring& ring) {
  // Those of an FP8 pair are rows of b, which L2 must keep only if several tiles read them.
  const ptx::Eviction eviction = Config<S>::kExchanged && !tile.shares_b ? kWeightEviction : ptx::Eviction::normal;
  const CodeLoader<token_shape(S)> loader{
      tile.group.product.a,       tile.params.experts.a, tile.params.map(tile.group, kTokenMap),
      tile.group.token_transport, tile.tokens,           eviction};
  loader.load(tile, ring, Config<S>::pause(tile.params, false), [&](int stage) {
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
__device__ __forceinline__ void load_tokens(const Params& params, int block, Ring ring) {
  for_each_tile<S>(params, block, Routed, true, [&](const Tile& tile) {
    if constexpr (Config<S>::kInPlace) {
      load_tokens_in_place<S>(tile, ring);
    } else {
      load_expanded_tokens<plan::may_need_repair(S)>(tile, ring, Config<S>::pause(params, false));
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
             params.map(tile.group, kCodeMap),
             tile.group.code_transport,
             rows,
             kEviction}
          .load(tile, ring, Config<S>::pause(params, For == Use::converting), also);
    };
    if (For == Use::experts && !Config<S>::kInPlace && tile.gate().half != 0) {
      load(std::type_identity<CodeLoader<weight_shape(S, true)>>{}, {tile.weights.first / 2, tile.weights.count / 2},
           [](int) {});
    } else {
      const ScaleAtoms<keeps_scale_bytes(S) ? Config<S>::kScaleBytes / kTileRows : Interleaved::kBlocks> scales(tile);
      load(std::type_identity<CodeLoader<weight_shape(S, false)>>{}, tile.weights, [&](int stage) {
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

/// With experts, a warp goes to its own code and asks for its tensor map before it waits for their schedule.
template <Scheme S, Use For>
__device__ __forceinline__ void load(const Params& params, int block, int warp, ptx::Shared start) {
  constexpr bool kRouted = For == Use::experts;
  const auto prefetch = [&](Map which) BLOCKSCALE_INLINE_LAMBDA {
    if (!kRouted) return;
    if (ptx::elect_one()) ptx::prefetch_map(params.map(params.groups[0], which));
    __syncwarp();
  };
  const auto rings = [&](bool for_tma) BLOCKSCALE_INLINE_LAMBDA {
    const Rings<S> found = rings_of<S>(params, block, kRouted, start);
    if (kRouted && for_tma) ptx::fence_async_proxy();  // it overwrites what the schedule was made in
    return found;
  };
  if (warp == kTokenWarp) {
    if (Config<S>::kInPlace) prefetch(kTokenMap);
    if (For != Use::converting) load_tokens<S, kRouted>(params, block, rings(true).tokens());
  } else if (warp == kCodeWarp) {
    prefetch(kCodeMap);
    load_codes<S, For>(params, block, rings(true).weights());
  } else {
    const Ring weights = rings(false).weights();
    if constexpr (Config<S>::kScaleBytes != 0) {
      if (Config<S>::has_scale_warps(params)) load_scales<S, For>(params, block, weights);
    }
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

}  // namespace blockscale::cuda::sm90
