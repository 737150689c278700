// What a block of the wide kernel has for a scheme: its registers, and its rings.
#pragma once

#include "cuda/sm90/scale_loader.cuh"

namespace blockscale::cuda::sm90 {

template <Scheme S>
struct Config {
  static constexpr bool kExchanged = plan::is_fp8_pair(S);
  static constexpr bool kInPlace = plan::reads_a_in_place(S);
  static constexpr int kDepth = traits_of(S).depth;
  static constexpr int kRowBytes = traits_of(S).row_bytes;
  static constexpr int kScaleBytes = traits_of(S).scale_bytes;
  static_assert(kRowBytes == DecoderOf<S>::kBits * kDepth * kStageK / 8);
  static constexpr bool kBlockScales = kExchanged || plan::decodes_fp8_blocks(S);
  static_assert(kBlockScales || plan::folds_scales(S) ||
                kScaleBytes == DecoderOf<S>::kScaleBytes * kStageK / kRun * kTileRows);

  /// The stages after which the loaders wait for Beginning, or 0. Weights of a byte need all the time that they can
  /// get, unless converters have code to fetch meanwhile. They have more, or angles too, for tokens that are not plain.
  /// The FP8 and block-scaled loops announce none.
  __device__ static int pause(const Params& params, bool converts) {
    if (kBlockScales) return 0;
    if (DecoderOf<S>::kBits < 8) return 2;
    if (!converts) return 0;
    return params.quantizes == Quantizes::nothing || params.quantizes == Quantizes::plain ? 3 : 1;
  }

  __device__ static bool has_scale_warps(const Params& params) {
    return keeps_scale_bytes(S) ? params.has_scale_warps : kScaleBytes != 0;
  }

  /// An ordered scheme may not: their schedule would take the time that it saves.
  static constexpr bool kMayHaveExperts = !plan::is_ordered(S);

  __device__ static bool has_experts(const Params& params) { return kMayHaveExperts && params.expert_count != 0; }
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
  __device__ static void init(const Params& params, ptx::Shared start, int warp, bool converts) {
    static_assert(2 * kMaxSlots == kThreads / 32);
    const int weight_fillers =
        1 + (Config<S>::has_scale_warps(params) ? kScaleWarps : 0) + (traits_of(S).one_ring ? 1 : 0);
    const int token_fillers = converts ? kConvertersASlot : 1;
    if (!ptx::elect_one()) return;
    Ring::init_slot(start + kBarrierPlace, warp, warp < kMaxSlots ? weight_fillers : token_fillers, kMultiplierWarps);
    if (plan::may_need_repair(S)) *shared_at<bool>(kFlaggedPlace) = false;
    if (Config<S>::pause(params, converts) != 0) Beginning::init();
    ptx::fence_barrier_init();
  }
};

/// With experts, it waits for their schedule, which also says how shared memory is laid out.
template <Scheme S>
__device__ __forceinline__ Rings<S> rings_of(const Params& params, int block, bool routed, ptx::Shared start) {
  if (!routed) return {start, params.openings[block].layout};
  ptx::sync_block<kThreads>();
  return {start, ExpertSchedule<S>(params).layout()};
}

}  // namespace blockscale::cuda::sm90
