#include "cpu/overflow.hpp"

#include <cmath>
#include <vector>

#include "cpu/reference_gemm.hpp"

namespace blockscale::cpu {
namespace {

/// It has no early exit, so that it is vectorized.
bool all_finite(const Tile& tile, const float* sums, int stride) {
  int others = 0;
  for (int r = 0; r < tile.rows; ++r, sums += stride) {
    for (int c = 0; c < tile.columns; ++c) others += magnitude_bits(sums[c]) >= kFloatInfinity ? 1 : 0;
  }
  return others == 0;
}

/// Whether a row of an operand holds a NaN. It is searched only if all its sums, `step` apart, are NaN.
bool holds_nan(const Matrix& matrix, std::int64_t row, const float* sums, int count, std::int64_t step) {
  for (int i = 0; i < count; ++i) {
    if (!std::isnan(sums[i * step])) return false;
  }
  for (int k = 0; k < matrix.cols; ++k) {
    if (std::isnan(matrix.value(row, k))) return true;
  }
  return false;
}

/// Of a sum in a tile.
struct Place {
  int row;
  int column;
};

/// For places that one of the reference's tiles can cover.
void redo(const Tile& tile, std::span<const Place> places, float* sums, std::int64_t stride) {
  const auto [top, bottom] = std::ranges::minmax(places, {}, &Place::row);
  const auto [left, right] = std::ranges::minmax(places, {}, &Place::column);
  const ReferenceSums exact = reference_sums({tile.product, tile.first_row + top.row, tile.first_column + left.column,
                                              bottom.row - top.row + 1, right.column - left.column + 1});
  for (const auto [row, column] : places) {
    sums[row * stride + column] = static_cast<float>(exact[row - top.row][column - left.column]);
  }
}

}  // namespace

void redo_overflows(const Tile& tile, float* sums, int stride) {
  if (all_finite(tile, sums, stride)) return;
  std::vector<bool> nan_rows(tile.rows);
  for (int r = 0; r < tile.rows; ++r) {
    nan_rows[r] = holds_nan(tile.product.a, tile.first_row + r, sums + r * stride, tile.columns, 1);
  }
  if (std::ranges::count(nan_rows, false) == 0) return;  // or every column would be searched
  std::vector<bool> nan_columns(tile.columns);
  for (int c = 0; c < tile.columns; ++c) {
    nan_columns[c] = holds_nan(tile.product.b, tile.first_column + c, sums + c, tile.rows, stride);
  }
  for (int top = 0; top < tile.rows; top += kReferenceTile) {
    for (int left = 0; left < tile.columns; left += kReferenceTile) {
      std::vector<Place> places;
      for (int r = top; r < std::min(top + kReferenceTile, tile.rows); ++r) {
        for (int c = left; c < std::min(left + kReferenceTile, tile.columns); ++c) {
          if (!nan_rows[r] && !nan_columns[c] && !std::isfinite(sums[r * stride + c])) places.push_back({r, c});
        }
      }
      if (!places.empty()) redo(tile, places, sums, stride);
    }
  }
}

}  // namespace blockscale::cpu
