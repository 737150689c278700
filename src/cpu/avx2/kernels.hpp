// The kernels for x86 processors with AVX2, FMA and F16C.
#pragma once

#include "cpu/tiles.hpp"

namespace blockscale::cpu::avx2 {

/// The columns that the blocked kernel computes at once.
inline constexpr int kPanel = 16;

/// The largest tiles that the kernels take.
inline constexpr TileSize kBlockedTile{252, 512};
inline constexpr int kStreamingRows = 8;

/// Not a power of two, so that the rows of sums fall in different cache sets.
inline constexpr int kSumStride = kBlockedTile.columns + kPanel;

// Each kernel adds a tile's products to sums[row * kSumStride + column], which must be aligned for vectors.
// A sum's bits do not depend on the tile's columns.

/// Every sum runs along K in order, so its bits do not depend on the tile's rows either.
void add_blocked(const Tile& tile, float* sums);

/// For few rows, whose products would not repay a weight's trip through memory as FP32.
void add_streaming(const Tile& tile, float* sums);

/// Writes the very bits that Epilogue::store does.
void store_sums(const Tile& tile, const float* sums);

}  // namespace blockscale::cpu::avx2
