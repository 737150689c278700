// The reference's sums, for kernels that meet values which FP32 cannot hold.
#pragma once

#include <array>

#include "cpu/tiles.hpp"

namespace blockscale::cpu {

inline constexpr int kReferenceTile = 32;

/// Indexed [row][column].
using ReferenceSums = std::array<std::array<double, kReferenceTile>, kReferenceTile>;

/// For a tile of at most kReferenceTile rows and columns.
ReferenceSums reference_sums(const Tile& tile);

}  // namespace blockscale::cpu
