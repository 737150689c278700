// Pieces of an operand of any kind, as FP32.
#pragma once

#include "cpu/avx2/stretch.hpp"

namespace blockscale::cpu::avx2 {

/// Writes to[row * stride + k], which must be aligned for vectors.
void decode_rows(const Stretch& stretch, std::int64_t first_row, int rows, float* to, int stride);

}  // namespace blockscale::cpu::avx2
