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
      : stages_(tile.stages), runs_(tile, thread), turn_(thread) {}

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
      tokens.wait_filled();
      runs_.complete(operands);
      multiply_stage<S, Tokens>(sums, operands, descriptor, turn_);
      if (++stage < stages_) weights.wait_filled();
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
  int stages_;
  WeightRuns<S> runs_;
  Turn turn_;
};

}  // namespace blockscale::cuda::sm90
