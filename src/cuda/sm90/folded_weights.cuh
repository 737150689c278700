// MXFP4 weights from shared memory to wgmma's register operand, as E4M3.
//
// A row's greatest scale in a stage is left to multiply that stage's sum. E4M3 then holds each code times what remains
// of its own scale, so long as that is not too far below. A stage in which one is takes a pass for each of its blocks.
#pragma once

#include "cuda/sm90/folds.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace blockscale::cuda::sm90 {

/// A thread has eight codes of each block of its two rows: four from each half.
template <int Depth>
class FoldedWeights {
  using Folding = Folds<Depth>;

 public:
  static constexpr int kBlocks = Folding::kBlocks;

  /// What each of a slice's wgmma takes.
  using Operands = std::array<uint4, kBlocks>;

  struct Slice {
    std::array<std::array<std::array<std::uint32_t, 2>, kBlocks>, 2> codes;
    Folding::Tables tables;
  };

  __device__ explicit FoldedWeights(unsigned thread)
      : code_place_(code_place<kRowBytes, true>(OwnedRows(thread).row(0), thread % 4 * 2)),
        fold_place_(ptx::opaque(Folding::place(thread / 4))) {}

  /// With the first slice, it begins a pass. `Scarce` is of registers.
  template <bool Scarce>
  [[nodiscard]] __device__ __forceinline__ Slice read(ptx::Shared slot, int index) {
    // Or each place that follows from it would take a register throughout.
    if (Scarce) code_place_ = ptx::opaque(code_place_);
    if (index == 0) head_ = Folding::load_head(slot + fold_place_);
    Slice slice{{}, Folding::load_tables(slot + fold_place_, index)};
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const ptx::Shared from = slot + index * kTileRows * kRowBytes + (code_place_ ^ (i * kRowBytes + j * 16));
        slice.codes[i][j] = {ptx::load_shared<2>(from), ptx::load_shared<2>(from + 8)};
      }
    }
    return slice;
  }

  /// Slices are folded in their order.
  [[nodiscard]] __device__ __forceinline__ Operands fold(Slice& slice, int index) {
    if (index == 0) spread_ = __any_sync(~0U, head_.spread != 0) != 0;  // by a vote, so that it is known to be uniform
    if (spread_) [[unlikely]] {
      Folding::keep_only(block_ - index * kBlocks, slice.tables, head_.factors);
      if (index == Depth - 1) block_ = (block_ + 1) % (Depth * kBlocks);
    }
    Operands operands;
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      const auto four = [&](int i, int half) {
        return Folding::look_up(head_, slice.tables[i][j], slice.codes[i][j][half]);
      };
      operands[j] = {four(0, 0), four(1, 0), four(0, 1), four(1, 1)};
    }
    wgmma::pin(operands);
    return operands;
  }

  // Of a pass that has been folded.
  [[nodiscard]] __device__ std::array<float, 2> factors() const { return head_.factors; }  ///< Of each row's sum.
  [[nodiscard]] __device__ bool ends_stage() const { return block_ == 0; }

 private:
  static constexpr int kRowBytes = kStageK / 2;

  unsigned code_place_;
  unsigned fold_place_;
  Folding::Head head_;
  bool spread_ = false;
  int block_ = 0;  ///< The next of a stage whose scales are spread.
};

}  // namespace blockscale::cuda::sm90
