// The planner of the narrow kernel: how many warps share each tile's K.
#pragma once

#include "format/product.hpp"
#include "plan/backend.hpp"

namespace blockscale::plan::narrow {

inline constexpr int kTileRows = 32;
inline constexpr int kWarps = 8;
inline constexpr int kResidentBlocks = 2;

constexpr int block_rows(int warps_a_tile) { return kWarps / warps_a_tile * kTileRows; }

/// For one launch. It is a power of two.
int warps_a_tile(std::span<const Product> products, const Hardware& hardware);

}  // namespace blockscale::plan::narrow
