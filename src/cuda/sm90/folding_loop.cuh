// The main loop for MXFP4 weights and FP8 tokens, on the FP8 tensor cores. Each pass is summed alone and then added,
// times its scales, into FP32. While one warpgroup folds or adds, the other multiplies.
#pragma once

#include "cuda/sm90/folded_weights.cuh"

namespace blockscale::cuda::sm90 {

template <Scheme S, int Tokens>
class FoldingLoop {
 public:
  Sums<Tokens> sums{};

  __device__ FoldingLoop(const Tile& tile, unsigned thread) : stages_(tile.stages), folded_(thread) {}

  __device__ __forceinline__ void run(Ring& weights, Ring& tokens) {
    read_pass(weights);
#pragma unroll 1
    do {
      const Pass pass = folded_.fold();
      const bool ends_stage = block_ == 0;
      const Ring current = tokens;
      const Ring folded = weights;
      if (ends_stage) {
        weights.advance();
        tokens.advance();
        ++stage_;
      }
      current.wait_filled();
#pragma unroll
      for (int first = 0; first < Tokens; first += kPart) {
        issue(pass, wgmma::swizzled_descriptor(current.slot() + first * kStageK));
        // No sooner, since an arrival does not wait for the reads that wgmma now has.
        if (first == 0 && ends_stage) folded.release();
        if (kReadsEarly && first + kPart == Tokens && stage_ < stages_) read_pass(weights);
        wgmma::wait<0>();
        add(first, pass, current.slot());
      }
      if (ends_stage) current.release();
      if (!kReadsEarly && stage_ < stages_) read_pass(weights);
    } while (stage_ < stages_);
  }

  [[nodiscard]] __device__ static std::uint32_t strain() { return 0; }

 private:
  using Pass = FoldedWeights::Pass;

  /// The registers cannot hold two sums of each element of a wide tile, nor its next weights, so it is summed in parts.
  /// If those are not of one width, ptxas serializes wgmma.
  static constexpr int kParts = Tokens <= 160 ? 1 : Tokens <= 224 ? 2 : Tokens == 240 ? 3 : 4;
  static constexpr int kPart = Tokens / kParts;
  static constexpr bool kReadsEarly = Tokens + kPart <= 320;

  __device__ __forceinline__ void read_pass(const Ring& weights) {
    weights.wait_filled();
    block_ = folded_.read(weights.slot(), block_);
  }

  __device__ __forceinline__ void issue(const Pass& pass, std::uint64_t tokens) {
    wgmma::fence();
    wgmma::Instruction<kPart>::e4m3_anew(part_.data(), pass.operands[0], tokens);
#pragma unroll
    for (int j = 1; j < FoldedWeights::kBlocks; ++j)
      wgmma::Instruction<kPart>::e4m3(part_.data(), pass.operands[j], wgmma::advance(tokens, j * kRun));
    wgmma::commit();
  }

  /// The tokens' scales follow their codes.
  __device__ __forceinline__ void add(int first, const Pass& pass, ptx::Shared slot) {
    wgmma::pin(part_);
#pragma unroll
    for (int token = first; token < first + kPart; token += kOctet) {
      float2 scales{1.0F, 1.0F};
      if (S == Scheme::mxfp4_fp8_blocks) {
        const int place = Tokens * kStageK + (token + first_owned_token(threadIdx.x)) * sizeof(float);
        scales = bits_as<float2>(ptx::load_shared_8(slot + place));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scaled = part_[(token - first) / 2 + i] * (i % 2 == 0 ? scales.x : scales.y);
        sums[token / 2 + i] = fmaf(scaled, pass.factors[i / 2], sums[token / 2 + i]);
        if (S == Scheme::mxfp4_fp8_blocks) wgmma::pin(sums[token / 2 + i]);  // or a register spills
      }
    }
  }

  int stages_;
  int stage_ = 0;
  int block_ = 0;  ///< The next of a stage whose scales are spread, or 0 if the stage needs no further pass.
  FoldedWeights folded_;
  Sums<kPart> part_{};
};

}  // namespace blockscale::cuda::sm90
