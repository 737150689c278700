#include "cpu/tiles.hpp"

#include <vector>

#include "cpu/parallel.hpp"
#include "format/dense.hpp"
#include "format/epilogue.hpp"

namespace blockscale::cpu {

void for_each_tile(std::span<const Group> groups, int most_rows, int most_columns,
                   const std::function<void(const Tile&)>& compute) {
  std::vector<std::int64_t> starts{0};
  for (const Group& group : groups) {
    starts.push_back(starts.back() +
                     ceil_div(group.out.shape.rows, most_rows) * ceil_div(group.out.shape.cols, most_columns));
  }
  parallel_for(starts.back(), [&](std::int64_t index) {
    const auto start = std::ranges::upper_bound(starts, index) - 1;
    const Group& group = groups[start - starts.begin()];
    const Shape& shape = group.out.shape;
    const std::int64_t strips = ceil_div(shape.rows, most_rows);
    const std::int64_t strip = (index - *start) % strips;
    const std::int64_t row = shape.rows * strip / strips;
    const std::int64_t column = (index - *start) / strips * most_columns;
    compute({group, row, column, static_cast<int>(shape.rows * (strip + 1) / strips - row),
             static_cast<int>(std::min<std::int64_t>(most_columns, shape.cols - column))});
  });
}

void store_tile(const Tile& tile, const float* sums, int stride) {
  const Group& group = tile.group;
  std::vector<float> factors(tile.columns);
  for (int c = 0; c < tile.columns; ++c) {
    factors[c] = column_factor(value_of(group.alpha, 0), value_of(group.b.global_scale, tile.first_column + c));
  }
  with_dtype(group.out.dtype, [&]<class Out>(Out) {
    for (int r = 0; r < tile.rows; ++r, sums += stride) {
      const float row_scale = value_of(group.a.global_scale, tile.first_row + r);
      auto* const to = row_of<typename Out::Bits>(group.out, tile.first_row + r) + tile.first_column;
      for (int c = 0; c < tile.columns; ++c) to[c] = Out::narrow(sums[c] * element_factor(factors[c], row_scale));
    }
  });
}

}  // namespace blockscale::cpu
