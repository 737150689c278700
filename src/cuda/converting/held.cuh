// A block's tokens, held in shared memory in the type and the order that its warps multiply.
//
// The blocks of a cluster take the stages of K in turn, and each holds a stretch of its own at a time. A line is one
// stage of one token, and a stage has a power of two of lines.
#pragma once

#include "cuda/sm80/tokens.cuh"

namespace blockscale::cuda::sm80 {

inline constexpr int kLineBytes = 2 * plan::kStageK;

/// Two to this power is the number of lines in a stage.
__device__ __forceinline__ int line_shift(const Work& work) { return ptx::bit_width(work.tokens.count - 1); }

/// A warp's view of its share of a stretch. Lanes past the last line of a stage read an earlier one.
class HeldTokens {
 public:
  static constexpr bool kDecoded = true;

  __device__ HeldTokens(const Params& params, const Work& work, Share share, ptx::Shared shared) {
    const unsigned lane = threadIdx.x % 32;
    const int stage_bytes = kLineBytes << line_shift(work);
    step_ = (share.count >> params.cluster_shift) * stage_bytes;
    stage_ = shared + (share.index >> params.cluster_shift) * stage_bytes - step_;
    place_ = ptx::opaque(token_place<kLineBytes>(lane / 4 & ((1 << line_shift(work)) - 1), lane % 4 * 4));
  }

  __device__ static void fetch(int /*stage*/) {}
  __device__ static void prepare() {}
  __device__ void advance() { stage_ += step_; }

  [[nodiscard]] __device__ uint4 read(int /*octet*/, int eighth) const {
    return ptx::load_shared_16(stage_ + (place_ ^ eighth * 16));
  }

 private:
  ptx::Shared stage_;
  int step_;
  unsigned place_;
};

}  // namespace blockscale::cuda::sm80
