// Warps that take the place of the expansion kernel for a few tokens: they decode or quantize those into the ring.
#pragma once

#include "cuda/sm90/staging.cuh"
#include "cuda/sm90/token_sources.cuh"

namespace blockscale::cuda::sm90 {

/// A warp makes one octet of every other slot, as plan/expansion.hpp lays that out. A lane has one run of it.
/// It waits only for those slots, since the others could go round without it.
template <bool Fp16>
class Converter {
 public:
  __device__ Converter(int warp, const Ring& ring)
      : ring_(ring), octet_(warp % kConvertersASlot), lead_(warp / kConvertersASlot) {
    if (lead_ != 0) ring_.advance();
  }

  __device__ __forceinline__ void fill(const Tile& tile) {
    const Matrix& a = tile.group.product.a;
    const QuantizingInput& how = tile.params.quantizing;
    const auto lane = static_cast<int>(threadIdx.x % 32);
    const RunPlace place{a, min(octet_ * kOctet + lane / 4, a.rows - 1), lane % 4 * kRun};
    const Quantizes quantizes = Fp16 ? Quantizes::nothing : tile.params.quantizes;
    if (quantizes == Quantizes::rotated_by_float32) {
      fill(tile, RotatedRuns<Float32>(place, how));
    } else if (Fp16 || !is_dense(a.kind)) {
      with_token_decoder(
          a, Fp16, [&](const auto& decoder) BLOCKSCALE_INLINE_LAMBDA { fill(tile, QuantizedRuns(decoder, place)); });
    } else if (quantizes == Quantizes::nothing) {
      fill(tile, PlainRuns<false>(place, how.rule));
    } else if (quantizes == Quantizes::plain) {
      fill(tile, PlainRuns<true>(place, how.rule));
    } else if (quantizes == Quantizes::rotated_by_bfloat16) {
      fill(tile, RotatedRuns<BFloat16>(place, how));
    } else {
      fill(tile, GeneralRuns(place, how));
    }
  }

 private:
  static constexpr int kTurns = kConverterWarps / kConvertersASlot;
  static_assert(kTurns == 2);

  /// It loads a turn ahead.
  template <class Runs>
  __device__ __forceinline__ void fill(const Tile& tile, Runs runs) {
    const int end = tile.first_stage + tile.stages;
    const int busy_end = octet_ * kOctet < tile.tokens.count ? end : 0;
    const int slots_end = end + staging_slots<false>(tile);
    int stage = tile.first_stage + lead_;
    tile.wait_for_inputs();
    auto next = runs.load(stage);
    if constexpr (requires { runs.begin(stage); }) runs.begin(stage);
#pragma unroll 1
    for (; stage < slots_end; stage += kTurns) {
      ring_.wait_released();
      if (stage < busy_end) {
        const auto current = next;
        if (stage + kTurns < end) next = runs.load(stage + kTurns);
        store(runs.convert(current, stage));
      }
      ring_.publish();
      if constexpr (requires { runs.look_ahead(stage); }) {
        if (stage + kTurns < busy_end) runs.look_ahead(stage + kTurns);
      }
      for (int i = 0; i < kTurns; ++i) ring_.advance();
    }
    lead_ = stage - slots_end;
  }

  __device__ __forceinline__ void store(const ConvertedRun& run) const {
    const auto words = bits_as<Codes<16>>(run.eighths);
    const ptx::Shared to = ring_.slot() + octet_ * kOctetBytes + threadIdx.x % 32 * sizeof(std::uint32_t);
#pragma unroll
    for (unsigned i = 0; i < words.size(); ++i) ptx::store_shared<4>(to + i * plan::kMatrixBytes, words[i]);
    if (!run.fits) *shared_at<bool>(kFlaggedPlace) = true;
    ptx::fence_async_proxy();
  }

  Ring ring_;  ///< At the warp's next slot.
  int octet_;
  int lead_;  ///< How far that is past the first of the next tile.
};

}  // namespace blockscale::cuda::sm90
