// The main loop for fp8_block weights and 16-bit tokens. No 16-bit type holds a code times an FP32 scale, so each stage
// is summed alone and then added, times its scales. While one warpgroup decodes or adds, the other multiplies.
#pragma once

#include "cuda/sm90/weight_runs.cuh"

namespace blockscale::cuda::sm90 {

template <Scheme S, int Tokens>
class BlockScaledLoop {
 public:
  Sums<Tokens> sums{};

  __device__ BlockScaledLoop(const Tile& tile, unsigned thread)
      : stages_(tile.stages),
        runs_(tile, thread),
        turn_(thread),
        scale_place_(row_scale_place(OwnedRows(thread).row(0))) {}

  __device__ __forceinline__ void run(Ring& weights, Ring& tokens) {
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) {
      weights.wait_filled();
      runs_.read(weights.slot());
      const auto scale = [&](unsigned i) {
        return bits_as<float>(ptx::load_shared<4>(weights.slot() + (scale_place_ ^ i * 4)));
      };
      const std::array scales{scale(0), scale(1)};
      runs_.take_scales(stage);
      const Operands operands = runs_.decode();
      runs_.release(weights);
      weights.advance();

      Sums<Tokens> part{};
      multiply(part, operands, tokens);
#pragma unroll
      for (int i = 0; i < Tokens / 2; ++i) sums[i] = fmaf(part[i], scales[i / 2 % 2], sums[i]);
    }
  }

  [[nodiscard]] __device__ static std::uint32_t strain() { return 0; }

 private:
  __device__ __forceinline__ void multiply(Sums<Tokens>& part, const Operands& operands, Ring& tokens) const {
    wgmma::pin(part);
    tokens.wait_filled();
    multiply_stage<S, Tokens>(part, operands, describe_tokens<S>(tokens.slot()), turn_);
    wgmma::wait();
    wgmma::pin(part);
    tokens.release();
    tokens.advance();
  }

  int stages_;
  WeightRuns<S> runs_;
  Turn turn_;
  unsigned scale_place_;
};

}  // namespace blockscale::cuda::sm90
