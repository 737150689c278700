#include "cpu/endings.hpp"

#include <vector>

#include "format/run_store.hpp"

namespace blockscale::cpu {
namespace {

template <class Out>
void store_as(const Tile& tile, const float* sums, int stride) {
  const Epilogue epilogue = tile.product.epilogue;
  const Gate places{epilogue.gate.half == 0 ? 0 : first_up(tile), 0, 0, 0};  // sums lie in a row as b's rows do in b
  std::vector<ColumnTerms> columns(tile.columns);
  for (int c = 0; c < tile.columns; ++c) columns[c] = epilogue.column(tile.first_column + c);
  std::vector<RunBits<Out>> runs(tile.columns / kRunLength);
  for (std::int64_t m = tile.first_row; m < tile.first_row + tile.rows; ++m, sums += stride) {
    const RowTerms row = epilogue.row(m);
    for (int c = 0; c < tile.columns; ++c) {
      runs[c / kRunLength][c % kRunLength] = epilogue.finish<Out>(sums[places.row_of_b(c)], columns[c], row);
    }
    with_run_store<Out>(epilogue, [&](auto store) {
      for (std::uint32_t i = 0; i < runs.size(); ++i) {
        store({runs[i], static_cast<std::uint32_t>(m), static_cast<std::uint32_t>(tile.first_column) + i * kRunLength},
              [&](float amax) { return larger_magnitude(amax, run_amax<Out>(runs[i ^ 1])); });
      }
    });
  }
}

}  // namespace

void store_runs(const Tile& tile, const float* sums, int stride) {
  with_dtype(tile.product.epilogue.dtype, [&]<class Out>(Out) { store_as<Out>(tile, sums, stride); });
}

}  // namespace blockscale::cpu
