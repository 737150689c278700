// Cutting products into tiles for the threads.
#pragma once

#include <functional>

#include "format/product.hpp"

namespace blockscale::cpu {

struct TileSize {
  int rows;
  int columns;
};

struct Tile {
  const Product& product;
  std::int64_t first_row;
  std::int64_t first_column;
  int rows;
  int columns;
};

/// Runs `compute` on every tile, in parallel. A product's rows are cut evenly, into tiles no larger than `size_for`
/// says. They start at its item of `first_rows`, if there are any.
void for_each_tile(std::span<const Product> products, std::span<const int> first_rows,
                   const std::function<TileSize(const Product&)>& size_for,
                   const std::function<void(const Tile&)>& compute);

}  // namespace blockscale::cpu
