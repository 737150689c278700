// The slow path of the FP32 kernels.
#pragma once

#include "cpu/tiles.hpp"

namespace blockscale::cpu {

/// An element times its scale may be out of FP32's range while its products are not. Such an element leaves its sums
/// infinite or NaN. This computes each of those again in FP64, unless a NaN in an operand explains it.
/// The sums are indexed [row * stride + column], and the finite ones keep their bits.
void redo_overflows(const Tile& tile, float* sums, int stride);

}  // namespace blockscale::cpu
