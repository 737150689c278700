// What the CPU kernels share: cutting groups into tiles for the threads, and storing a tile's sums.
#pragma once

#include <functional>

#include "blockscale/gemm.hpp"

namespace blockscale::cpu {

struct Tile {
  const Group& group;
  std::int64_t first_row;
  std::int64_t first_column;
  int rows;
  int columns;
};

/// Runs `compute` on every tile, in parallel. A group's rows are cut evenly.
void for_each_tile(std::span<const Group> groups, int most_rows, int most_columns,
                   const std::function<void(const Tile&)>& compute);

/// Scales, rounds and writes sums[row * stride + column].
void store_tile(const Tile& tile, const float* sums, int stride);

}  // namespace blockscale::cpu
