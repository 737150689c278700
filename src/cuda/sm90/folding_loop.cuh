// The main loop for MXFP4 weights and FP8 tokens, on the FP8 tensor cores. Each pass is summed alone and then added,
// times its scales, into FP32. While one warpgroup folds or adds, the other multiplies.
#pragma once

#include "cuda/sm90/folded_weights.cuh"
#include "cuda/sm90/turn.cuh"

namespace blockscale::cuda::sm90 {

template <Scheme S, int Tokens>
class FoldingLoop {
 public:
  Sums<Tokens> sums{};

  __device__ FoldingLoop(const Tile& tile, unsigned thread) : stages_(tile.stages), folded_(thread), turn_(thread) {}

  /// Slots are given back once wgmma has ended, since it has then taken all that was loaded from them.
  __device__ __forceinline__ void run(Ring& weights, Ring& tokens) {
    begin_pass(weights);
#pragma unroll 1
    do {
      const Ring current = tokens;
      const Ring folded = weights;
      const std::uint64_t descriptor = wgmma::swizzled_descriptor(current.slot());
      const Operands operands = fold(weights.slot());
      current.wait_filled();
      issue(operands, descriptor, 0);
      Beginning::announce();
      std::array factors = folded_.factors();
      wgmma::pin(factors);
      const bool ends_stage = folded_.ends_stage();
      if (ends_stage) {
        weights.advance();
        tokens.advance();
        ++stage_;
      }
#pragma unroll
      for (int first = 0; first < Tokens; first += kPart) {
        if (first > 0) issue(operands, wgmma::advance(descriptor, first * kStageK), first / kPart);
        const bool last = first + kPart == Tokens;
        if (last && kReadsEarly) begin_pass(weights);
        wgmma::wait();
        if (last && S == Scheme::mxfp4_fp8 && ends_stage) current.release_with(folded);
        if (last && kReadsBetween) begin_pass(weights);
        add(first, factors, current.slot());
      }
      if (S != Scheme::mxfp4_fp8 && ends_stage) current.release_with(folded);
      if (!kReadsEarly && !kReadsBetween) begin_pass(weights);
    } while (stage_ < stages_);
  }

  [[nodiscard]] __device__ static std::uint32_t strain() { return 0; }

 private:
  static constexpr int kDepth = traits_of(S).depth;
  using Weights = FoldedWeights<kDepth>;
  using Operands = std::array<typename Weights::Operands, kDepth>;

  /// The registers cannot hold two sums of each element of a wide tile, nor its next weights, so it is summed in parts.
  /// If those are not of one width, ptxas serializes wgmma.
  static constexpr int kParts = Tokens <= 160 ? 1 : Tokens <= 208 ? 2 : Tokens == 240 ? 3 : 4;
  static constexpr int kPart = Tokens / kParts;
  static constexpr int kSums = (Tokens + kPart) / 2;  ///< A thread's. The more there are, the later it reads weights.
  static constexpr bool kReadsEarly = kSums <= 132;
  static constexpr bool kReadsBetween = !kReadsEarly && kSums <= 156;
  static constexpr bool kScarce = kSums > 128;

  /// For a whole pass. A second slice is read as early as there are registers for it.
  __device__ __forceinline__ Operands fold(ptx::Shared slot) {
    Operands operands;
    typename Weights::Slice second;
    if (kDepth > 1 && kParts == 1) second = folded_.template read<kScarce>(slot, 1);
    operands.front() = folded_.fold(first_, 0);
    if (kDepth > 1 && kParts > 1) second = folded_.template read<kScarce>(slot, 1);
    if (kDepth > 1) operands.back() = folded_.fold(second, 1);
    return operands;
  }

  /// After the last stage it reads junk, which is not used.
  __device__ __forceinline__ void begin_pass(const Ring& weights) {
    if (stage_ < stages_) weights.wait_filled();
    first_ = folded_.template read<kScarce>(weights.slot(), 0);
  }

  /// The warpgroups may differ in their passes, so only a stage's last takes a turn.
  __device__ __forceinline__ void issue(const Operands& operands, std::uint64_t tokens, int part) {
    constexpr int kBlocks = Weights::kBlocks;
    const bool in_turn = Tokens >= Turn::kFewestTokens && folded_.ends_stage();
    if (part == 0) turn_.take(in_turn);
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < kDepth * kBlocks; ++i) {
      const int place = i / kBlocks * round_up(Tokens, token_box(S)) * kStageK + i % kBlocks * kRun;
      const uint4 weights = operands[i / kBlocks][i % kBlocks];
      i == 0 ? wgmma::Instruction<kPart>::e4m3_anew(part_.data(), weights, tokens)
             : wgmma::Instruction<kPart>::e4m3(part_.data(), weights, wgmma::advance(tokens, place));
      turn_.issued(part * kDepth * kBlocks + i + 1, kParts * kDepth * kBlocks, in_turn);
    }
    wgmma::commit();
  }

  /// The tokens' scales follow their codes.
  __device__ __forceinline__ void add(int first, const std::array<float, 2>& factors, ptx::Shared slot) {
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
        sums[token / 2 + i] = fmaf(scaled, factors[i / 2], sums[token / 2 + i]);
        if (S == Scheme::mxfp4_fp8_blocks) wgmma::pin(sums[token / 2 + i]);  // or a register spills
      }
    }
  }

  int stages_;
  int stage_ = 0;
  Weights folded_;
  Turn turn_;
  Weights::Slice first_;
  Sums<kPart> part_{};
};

}  // namespace blockscale::cuda::sm90
