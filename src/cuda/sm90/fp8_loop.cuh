// The main loop on the FP8 tensor cores. They keep few bits of a sum, so each stage is summed alone and then added,
// times its block scales, into FP32. While one warpgroup adds, the other has the tensor cores.
#pragma once

#include "cuda/sm90/sums.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace blockscale::cuda::sm90 {

template <Scheme S, int Tokens>
class Fp8Loop {
 public:
  Sums<Tokens> sums{};

  __device__ Fp8Loop(const Tile& tile, unsigned thread) : stages_(tile.stages), owned_(thread) {
    // The lane points at a row of one of the four matrices that make an operand.
    const unsigned lane = thread % 32;
    const unsigned row = OwnedRows(thread - lane + lane % 8 * 4).row(lane / 8 % 2);
    code_place_ = ptx::opaque(code_place<kStageK>(row, lane / 16 * 16));
    scale_place_ = ptx::opaque(kTileRows * kStageK + token_scale_place(first_owned_token(thread)));
  }

  __device__ __forceinline__ void run(Ring& weights, Ring& tokens) {
    weights.wait_filled();
    read(weights.slot());
    int stage = 0;
#pragma unroll 1
    do {
      tokens.wait_filled();
      const std::uint64_t descriptor = wgmma::swizzled_descriptor(tokens.slot());
      const Ring current = weights;
      weights.advance();
      if constexpr (kFront != 0) {
        Sums<kFront> front;
        issue<0, kFront>(front, descriptor);
        wgmma::wait<0>();
        add<0, kFront>(front, current.slot());
      }
      Sums<Tokens - kFront> back;
      issue<kFront, Tokens - kFront>(back, descriptor);
      if (++stage < stages_) weights.wait_filled();
      wgmma::wait<0>();
      wgmma::pin(operands_);
      read(weights.slot());  // after the last stage this is junk, and unused
      tokens.release();
      tokens.advance();
      add<kFront, Tokens - kFront>(back, current.slot());
      current.release();
    } while (stage < stages_);
  }

  [[nodiscard]] __device__ static std::uint32_t strain() { return 0; }

 private:
  /// The registers cannot hold two sums of each element of a wide tile, so its stage is done in two parts.
  static constexpr int kFront = Tokens > 160 ? Tokens / 32 * 16 : 0;

  __device__ __forceinline__ void read(ptx::Shared slot) {
#pragma unroll
    for (int i = 0; i < 4; ++i) operands_[i] = ptx::load_matrices((slot + code_place_) ^ 32 * i);
  }

  template <int First, int Count>
  __device__ __forceinline__ void issue(Sums<Count>& part, std::uint64_t descriptor) {
    using Instruction = wgmma::Instruction<Count>;
    wgmma::fence();
    Instruction::set_e4m3(part.data(), operands_[0], wgmma::advance(descriptor, First * kStageK));
#pragma unroll
    for (int i = 1; i < 4; ++i) {
      Instruction::add_e4m3(part.data(), operands_[i], wgmma::advance(descriptor, First * kStageK + 32 * i));
    }
    wgmma::commit();
  }

  template <int First, int Count>
  __device__ __forceinline__ void add(Sums<Count>& part, ptx::Shared slot) {
    wgmma::pin(part);
    std::array<float, 2> row_scales{1.0F, 1.0F};
#pragma unroll
    for (int i = 0; i < 2 && S == Scheme::fp8_row_blocks; ++i) {
      row_scales[i] = bits_as<float>(ptx::load_shared<4>(slot + kTileRows * kStageK + row_scale_place(owned_.row(i))));
    }
#pragma unroll
    for (int token = 0; token < Count; token += 2 * kOctet) {
      std::array<float, 4> scales{1.0F, 1.0F, 1.0F, 1.0F};
      if (S != Scheme::fp8_plain) {
        scales = bits_as<decltype(scales)>(ptx::load_shared_16(slot + scale_place_ + token_scale_place(First + token)));
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = sums[(First + token) / 2 + i];
        sum = fmaf(part[token / 2 + i], scales[i / 4 * 2 + i % 2] * row_scales[i / 2 % 2], sum);
        wgmma::pin(sum);  // or the addition is put off until after the next part, whose registers it then holds
      }
    }
  }

  int stages_;
  OwnedRows owned_;
  unsigned code_place_;
  unsigned scale_place_;
  std::array<uint4, 4> operands_;
};

}  // namespace blockscale::cuda::sm90
