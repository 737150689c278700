// What the CPU kernels share: cutting products into tiles for the threads, and storing a tile's sums.
#pragma once

#include <functional>

#include "format/product.hpp"

namespace blockscale::cpu {

struct Tile {
  const Product& product;
  std::int64_t first_row;
  std::int64_t first_column;
  int rows;
  int columns;
};

/// Runs `compute` on every tile, in parallel. A product's rows are cut evenly.
void for_each_tile(std::span<const Product> products, int most_rows, int most_columns,
                   const std::function<void(const Tile&)>& compute);

/// Scales, rounds and writes sums[row * stride + column].
void store_tile(const Tile& tile, const float* sums, int stride);

}  // namespace blockscale::cpu
