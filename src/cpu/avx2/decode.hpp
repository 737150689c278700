// Pieces of an operand of any kind, as FP32.
#pragma once

#include "format/matrix.hpp"

namespace blockscale::cpu::avx2 {

/// Columns of a matrix. The first is a multiple of kStretchAlignment.
struct Stretch {
  std::int64_t first;
  int length;
};

/// Every format starts a block, and a group of interleaved scales, here.
inline constexpr int kStretchAlignment = 128;

/// Writes to[row * stride + k], which must be aligned for vectors.
void decode_rows(const Matrix& matrix, std::int64_t first_row, int rows, Stretch stretch, float* to, int stride);

/// Asks for a row's stretch. Those of successive rows are too far apart for the hardware to foresee.
inline void prefetch_row(const Matrix& matrix, std::int64_t row, Stretch stretch) {
  constexpr int kLineBytes = 64;
  if (row >= matrix.rows) return;
  const std::uint8_t* codes = matrix.code_at(row, stretch.first);
  const int bytes = stretch.length / 8 * matrix.bits;
  for (int offset = 0; offset < bytes; offset += kLineBytes) __builtin_prefetch(codes + offset);
  __builtin_prefetch(codes + bytes - 1);
  if (matrix.scales != nullptr) __builtin_prefetch(matrix.scale_at(row, stretch.first));
}

}  // namespace blockscale::cpu::avx2
