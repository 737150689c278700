// Where the scale of a row's block lies, in either layout.
#pragma once

#include "blockscale/types.hpp"
#include "format/portable.hpp"

namespace blockscale {

/// The interleaved layout is a row-major grid of atoms, each holding 128 rows by 4 blocks:
///
///     byte  0..3    4..7    8..11   12..15  16..19  ...  508..511
///     row   0       32      64      96      1       ...  127        (4 blocks each)
struct Interleaved {
  static constexpr int kRows = 128;
  static constexpr int kBlocks = 4;
  static constexpr int kAtomBytes = kRows * kBlocks;

  /// For rows that have `blocks` scales each.
  template <class Index>
  BLOCKSCALE_INLINE static constexpr Index offset(Index row, Index block, Index blocks) {
    const Index atom = row / kRows * ceil_div(blocks, kBlocks) + block / kBlocks;
    return atom * kAtomBytes + row % 32 * 16 + row % kRows / 32 * kBlocks + block % kBlocks;
  }
};

/// The rows and blocks that one matrix's scales occupy, padding included.
struct ScaleExtent {
  std::int64_t rows;
  std::int64_t blocks;
};

BLOCKSCALE_INLINE constexpr ScaleExtent scale_extent(ScaleLayout layout, std::int64_t rows, std::int64_t blocks) {
  if (layout == ScaleLayout::plain) return {rows, blocks};
  return {round_up(rows, Interleaved::kRows), round_up(blocks, Interleaved::kBlocks)};
}

BLOCKSCALE_INLINE constexpr std::int64_t scale_offset(ScaleLayout layout, std::int64_t row_stride, std::int64_t row,
                                                      std::int64_t block, std::int64_t blocks) {
  return layout == ScaleLayout::plain ? row * row_stride + block : Interleaved::offset(row, block, blocks);
}

}  // namespace blockscale
