#include "cpu/tiles.hpp"

#include <vector>

#include "cpu/parallel.hpp"
#include "format/dense.hpp"
#include "format/epilogue.hpp"

namespace blockscale::cpu {

void for_each_tile(std::span<const Product> products, int most_rows, int most_columns,
                   const std::function<void(const Tile&)>& compute) {
  std::vector<std::int64_t> starts{0};
  for (const Product& product : products) {
    starts.push_back(starts.back() + ceil_div(product.a.rows, most_rows) * ceil_div(product.b.rows, most_columns));
  }
  parallel_for(starts.back(), [&](std::int64_t index) {
    const auto start = std::ranges::upper_bound(starts, index) - 1;
    const Product& product = products[start - starts.begin()];
    const Shape shape{product.a.rows, product.b.rows};
    const std::int64_t strips = ceil_div(shape.rows, most_rows);
    const std::int64_t strip = (index - *start) % strips;
    const std::int64_t row = shape.rows * strip / strips;
    const std::int64_t column = (index - *start) / strips * most_columns;
    compute({product, row, column, static_cast<int>(shape.rows * (strip + 1) / strips - row),
             static_cast<int>(std::min<std::int64_t>(most_columns, shape.cols - column))});
  });
}

void store_tile(const Tile& tile, const float* sums, int stride) {
  for (int r = 0; r < tile.rows; ++r, sums += stride) {
    for (int c = 0; c < tile.columns; ++c)
      tile.product.epilogue.store(tile.first_row + r, tile.first_column + c, sums[c]);
  }
}

}  // namespace blockscale::cpu
