// The main loop for 16-bit tokens: it decodes weights in registers, and gives them to wgmma from there.
#pragma once

#include "cuda/sm90/weight_runs.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace blockscale::cuda::sm90 {

/// Sums one tile. wgmma runs in batches of four; while one batch runs, the next one's weights are decoded.
template <Scheme S, int Tokens>
class DecodingLoop {
 public:
  Sums<Tokens> sums{};

  __device__ DecodingLoop(const Tile& tile, unsigned thread) : stages_(tile.stages), runs_(tile, thread) {}

  __device__ __forceinline__ void run(Ring& weights, Ring& tokens) {
    wgmma::pin(sums);
    weights.wait_filled();
    runs_.read(weights.slot());
    int stage = 0;
    runs_.take_scales(0);
    decode(0);
    std::uint64_t descriptor = describe(tokens);
    bool filled = false;
#pragma unroll 1
    do {
      if (!filled) tokens.wait_filled();
      issue(0, descriptor);
      decode(1);
      weights.release();  // every register that read() loaded has been used
      weights.advance();
      if (++stage < stages_) weights.wait_filled();
      runs_.read(weights.slot());  // after the last stage this is junk, and unused
      issue(1, descriptor);
      runs_.take_scales(stage);
      wgmma::wait<1>();
      decode(0);
      const Ring current = tokens;
      tokens.advance();
      descriptor = describe(tokens);
      filled = tokens.is_filled();
      // With wgmma in flight across the loop's back edge, ptxas serializes a kernel of many widths. The other
      // warpgroup fills the gap.
      wgmma::wait<0>();
      current.release();
    } while (stage < stages_);
    wgmma::pin(sums);
  }

  [[nodiscard]] __device__ std::uint32_t strain() const { return runs_.strain(); }

 private:
  static constexpr int kBatch = 4;

  __device__ static std::uint64_t describe(const Ring& tokens) {
    return wgmma::descriptor(tokens.slot(), plan::kMatrixBytes, kOctetBytes);
  }

  __device__ __forceinline__ void decode(int batch) {
    runs_.decode(2 * batch, &operands_[batch][0]);
    runs_.decode(2 * batch + 1, &operands_[batch][2]);
    wgmma::pin(operands_[batch]);
  }

  __device__ __forceinline__ void issue(int batch, std::uint64_t descriptor) {
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int step = batch * kBatch + i;  // 16 of K: two matrices
      wgmma::multiply_add<plan::uses_fp16(S), Tokens, kOctetBytes>(
          sums.data(), operands_[batch][i], wgmma::advance(descriptor, step * 2 * plan::kMatrixBytes));
    }
    wgmma::commit();
  }

  int stages_;
  WeightRuns<DecoderOf<S>> runs_;
  std::array<std::array<uint4, kBatch>, 2> operands_;
};

}  // namespace blockscale::cuda::sm90
