// A warp's own slots of BF16 tokens, each rounded to MXFP8 as it arrives.
#pragma once

#include "cuda/converting/rounding.cuh"
#include "cuda/sm80/tokens.cuh"

namespace blockscale::cuda::sm80 {

/// A lane's run of a token is one block, and no other lane reads it.
template <int Octets>
class RoundedSlots : public TokenSlots<16, Octets> {
 public:
  static constexpr bool kDecoded = true;

  /// `unfit` gets a bit for each octet whose token the lane cannot round, eight bits apart.
  __device__ RoundedSlots(const Work& work, int warp, ptx::Shared shared, Rule rule, std::uint32_t& unfit)
      : TokenSlots<16, Octets>(work, warp, shared), rule_(rule), unfit_(unfit) {}

  __device__ __forceinline__ void prepare() const {
#pragma unroll 1
    for (int octet = 0; octet < Octets; ++octet) {
      std::array<uint4, 4> pieces;
#pragma unroll
      for (int i = 0; i < 4; ++i) pieces[i] = this->read(octet, i);
      auto values = bits_as<Codes<16>>(pieces);
      if (!round_to_mxfp8(values, rule_)) unfit_ |= 1U << octet * plan::kOctet;
#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::store_shared_16(this->place(octet, i), reorder(eighth_of(values, i)));
    }
  }

 private:
  Rule rule_;
  std::uint32_t& unfit_;
};

}  // namespace blockscale::cuda::sm80
