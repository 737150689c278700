// The main loop for 16-bit tokens: it decodes weights in registers, and gives them to wgmma from there.
#pragma once

#include "cuda/sm90/weight_runs.cuh"

namespace blockscale::cuda::sm90 {

/// Sums one tile. While one warpgroup decodes a stage, the other has the tensor cores.
template <Scheme S, int Tokens>
class DecodingLoop {
 public:
  Sums<Tokens> sums{};

  __device__ DecodingLoop(const Tile& tile, unsigned thread)
      : stages_(tile.stages), runs_(tile, thread), second_(__any_sync(~0U, thread >= kMultipliers / 2) != 0) {}

  __device__ __forceinline__ void run(Ring& weights, Ring& tokens) {
    wgmma::pin(sums);
    weights.wait_filled();
    runs_.read(weights.slot());
    runs_.take_scales(0);
    Beginning::announce();
    int stage = 0;
#pragma unroll 1
    do {
      Operands operands = runs_.decode();
      runs_.release(weights);
      weights.advance();
      const std::uint64_t descriptor = describe_tokens<S>(tokens.slot());
      wait_for(tokens, stage == 1);  // in the first stage, fetching this code keeps them level
      runs_.complete(operands);
      multiply_stage<S, Tokens>(sums, operands, descriptor);
      if (++stage < stages_) wait_for(weights, false);
      runs_.read(weights.slot());  // after the last stage this is junk, and unused
      runs_.take_scales(stage);
      const Ring current = tokens;
      tokens.advance();
      // With wgmma in flight across the loop's back edge, ptxas serializes a kernel of many widths.
      wgmma::wait();
      current.release();
    } while (stage < stages_);
    wgmma::pin(sums);
  }

  [[nodiscard]] __device__ std::uint32_t strain() const { return runs_.strain(); }

 private:
  /// Warpgroups that start their wgmma together also end them together, and then both decode while the tensor cores
  /// idle, for the rest of the tile. So after a wait that they may have shared, the second lets the first get ahead.
  __device__ __forceinline__ void wait_for(const Ring& ring, bool are_level) const {
    constexpr unsigned kLeadCycles = 160;
    if constexpr (Tokens < 64) {  // then it costs little
      ring.wait_filled();
    } else if constexpr (Tokens > 192) {  // their ring may have only two slots, and a lead after each wait adds up
      ring.wait_filled();
      if (are_level) [[unlikely]]
        give_lead(kLeadCycles);
    } else if (!ring.is_filled() || are_level) [[unlikely]] {
      ring.wait_filled();
      // NVFP4 in the order of K loses a short lead on wide tiles. MXFP4 is slower with a long one.
      give_lead(S == Scheme::nvfp4_bf16_ordered && Tokens > 128 ? 3 * Tokens : kLeadCycles);
    }
  }

  __device__ __forceinline__ void give_lead(unsigned cycles) const {
    if (!second_) return;
    const auto start = static_cast<unsigned>(clock());
    while (static_cast<unsigned>(clock()) - start < cycles) continue;
    __syncwarp();
  }

  int stages_;
  WeightRuns<S> runs_;
  bool second_;
};

}  // namespace blockscale::cuda::sm90
