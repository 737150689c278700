// Tiles whose results are gated or quantized. Their columns are whole runs, or for MX whole blocks.
#pragma once

#include "cpu/tiles.hpp"

namespace blockscale::cpu {

/// Where the sums of a tile's up values start in a row, if b has all its gate rows first.
inline int first_up(const Tile& tile) { return round_up(tile.columns / 2, kRunLength); }

/// Calls sum(part, first) for each stretch of b's rows that a tile needs. The part's columns are those rows, and its
/// sums belong in each row of the tile's from `first` on.
template <class Sum>
void for_each_part(const Tile& tile, Sum sum) {
  const int half = tile.product.epilogue.gate.half;
  if (half == 0) return sum(tile, 0);
  sum(Tile{tile.product, tile.first_row, tile.first_column / 2, tile.rows, tile.columns / 2}, 0);
  sum(Tile{tile.product, tile.first_row, tile.first_column / 2 + half, tile.rows, tile.columns / 2}, first_up(tile));
}

/// For the endings that are not plain. The rows of sums are `stride` apart.
void store_runs(const Tile& tile, const float* sums, int stride);

}  // namespace blockscale::cpu
