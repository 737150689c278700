#include "cpu/tiles.hpp"

#include <vector>

#include "cpu/parallel.hpp"

namespace blockscale::cpu {

void for_each_tile(std::span<const Product> products, std::span<const int> first_rows,
                   const std::function<TileSize(const Product&)>& size_for,
                   const std::function<void(const Tile&)>& compute) {
  std::vector<TileSize> sizes;
  std::vector<std::int64_t> starts{0};
  for (const Product& product : products) {
    const TileSize size = sizes.emplace_back(size_for(product));
    starts.push_back(starts.back() +
                     std::int64_t{ceil_div(product.a.rows, size.rows)} * ceil_div(product.b.rows, size.columns));
  }
  parallel_for(starts.back(), [&](std::int64_t index) {
    const auto start = std::ranges::upper_bound(starts, index) - 1;
    const Product& product = products[start - starts.begin()];
    const TileSize size = sizes[start - starts.begin()];
    const Shape shape{product.a.rows, product.b.rows};
    const std::int64_t strips = ceil_div(shape.rows, size.rows);
    const std::int64_t strip = (index - *start) % strips;
    const std::int64_t row = shape.rows * strip / strips;
    const std::int64_t column = (index - *start) / strips * size.columns;
    const int first_row = first_rows.empty() ? 0 : first_rows[start - starts.begin()];
    compute({product, first_row + row, column, static_cast<int>(shape.rows * (strip + 1) / strips - row),
             static_cast<int>(std::min<std::int64_t>(size.columns, shape.cols - column))});
  });
}

}  // namespace blockscale::cpu
