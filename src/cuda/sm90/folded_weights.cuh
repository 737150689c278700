// MXFP4 weights from shared memory to wgmma's register operand, as E4M3.
//
// A row's greatest scale in a stage is left to multiply that stage's sum. E4M3 then holds each code times what remains
// of its own scale, so long as that is not too far below. A stage in which one is takes a pass for each of its blocks.
#pragma once

#include "cuda/sm90/folds.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace blockscale::cuda::sm90 {

/// A thread has eight codes of each block of its two rows: four from each half.
class FoldedWeights {
 public:
  static constexpr int kBlocks = Folds::kBlocks;

  /// What each of four wgmma takes, and what each row's sum of them must be multiplied by.
  struct Pass {
    std::array<uint4, kBlocks> operands;
    std::array<float, 2> factors;
  };

  __device__ explicit FoldedWeights(unsigned thread)
      : code_place_(code_place<kRowBytes, true>(OwnedRows(thread).row(0), thread % 4 * 2)),
        fold_place_(ptx::opaque(Folds::place(thread / 4))) {}

  /// Reads the pass that starts at a block. Returns the block at which the next one does.
  __device__ __forceinline__ int read(ptx::Shared slot, int block) {
    code_place_ = ptx::opaque(code_place_);  // or each place that follows from it would take a register throughout
    folds_ = Folds::load(slot + fold_place_);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) {
        const ptx::Shared from = slot + (code_place_ ^ (i * kRowBytes + j * 16));
        codes_[i][j] = {ptx::load_shared<2>(from), ptx::load_shared<2>(from + 8)};
      }
    }
    if (__any_sync(~0U, folds_.spread != 0) == 0) [[likely]]  // the vote tells the compiler that it is uniform
      return 0;
    folds_.keep_only(block);
    return (block + 1) & (kBlocks - 1);
  }

  [[nodiscard]] __device__ __forceinline__ Pass fold() const {
    Pass pass{{}, folds_.factors};
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      const auto four = [&](int i, int half) { return folds_.look_up(folds_.tables[i][j], codes_[i][j][half]); };
      pass.operands[j] = {four(0, 0), four(1, 0), four(0, 1), four(1, 1)};
    }
    wgmma::pin(pass.operands);
    wgmma::pin(pass.factors);
    return pass;
  }

 private:
  static constexpr int kRowBytes = kStageK / 2;

  unsigned code_place_;
  unsigned fold_place_;
  std::array<std::array<std::array<std::uint32_t, 2>, kBlocks>, 2> codes_;
  Folds folds_;
};

}  // namespace blockscale::cuda::sm90
