// A warp's own slots of BF16 tokens, each rounded to MXFP8 as it arrives.
#pragma once

#include "cuda/common/rounding.cuh"
#include "cuda/sm80/tokens.cuh"

namespace blockscale::cuda::sm80 {

/// A lane's run of a token is one block, and no other lane reads it.
class RoundedSlots : public TokenSlots<16, 1> {
 public:
  static constexpr bool kDecoded = true;

  /// It sets `unfit` if the lane cannot round its token.
  __device__ RoundedSlots(const Work& work, int warp, ptx::Shared shared, Rule rule, bool& unfit)
      : TokenSlots(work, warp, shared), rule_(rule), unfit_(unfit) {}

  __device__ __forceinline__ void prepare() const {
    auto values = bits_as<Codes<16>>(std::array{read(0, 0), read(0, 1), read(0, 2), read(0, 3)});
    unfit_ |= !round_to_mxfp8(values, rule_);
#pragma unroll
    for (int i = 0; i < 4; ++i) ptx::store_shared_16(place(0, i), reorder(eighth_of(values, i)));
  }

 private:
  Rule rule_;
  bool& unfit_;
};

}  // namespace blockscale::cuda::sm80
