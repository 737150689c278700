// An operand's codes, and a product's results, as TMA sees them.
#pragma once

#include "plan/expansion.hpp"

namespace blockscale::plan {

struct ByteMatrix {
  std::int64_t row_bytes;
  std::int64_t rows;
};

/// Matrices of one size in memory.
struct ByteMatrices {
  const void* base;
  ByteMatrix size;
  std::int64_t row_stride;
  std::int64_t count;
  std::int64_t step;  ///< From one to the next.
};

/// Of `count` operands that are `step` bytes apart. A prepared one is a single column of its tiles.
inline ByteMatrices codes_of(const Matrix& x, std::int64_t count, std::int64_t step) {
  if (step == 0) count = 1;
  if (!x.tiled) return {x.codes, {std::int64_t{x.cols} * x.bits / 8, x.rows}, x.code_stride, count, step};
  const int row_bytes = Tiled::kCols / 8 * x.bits;
  const std::int64_t rows = round_up(std::int64_t{x.rows}, Tiled::kRows) * stage_count(x.cols);
  return {x.codes, {row_bytes, rows}, row_bytes, count, step};
}

/// For a plain ending.
inline ByteMatrices results_of(const Product& product) {
  const auto& [a, b, epilogue] = product;
  const std::int64_t bytes = element_bytes(epilogue.dtype);
  return {epilogue.out, {bytes * b.rows, a.rows}, bytes * epilogue.stride, 1, 0};
}

/// Whether TMA can copy them, when each row must start at a multiple of `alignment`.
inline bool suits_tma(const ByteMatrices& matrices, int alignment = 16) {
  const auto& [base, size, row_stride, count, step] = matrices;
  const auto suits = [&](std::int64_t items, std::int64_t stride) {
    return items == 1 ||
           (stride % alignment == 0 && stride >= matrices.size.row_bytes && stride < std::int64_t{1} << 40);
  };
  return size.row_bytes > 0 && size.row_bytes % 16 == 0 && size.rows < std::int64_t{1} << 31 &&
         is_aligned(base, alignment) && suits(size.rows, row_stride) && suits(count, step);
}

}  // namespace blockscale::plan
