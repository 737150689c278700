// The planner of the narrow kernel: how many warps share each tile's K.
#pragma once

#include "format/experts.hpp"
#include "plan/backend.hpp"

namespace blockscale::plan::narrow {

inline constexpr int kTileRows = 32;
inline constexpr int kWarps = 8;
inline constexpr int kResidentBlocks = 2;

constexpr int block_rows(int warps_a_tile) { return kWarps / warps_a_tile * kTileRows; }

/// For one launch, in which each product has `strips` of tokens. It is a power of two.
int warps_a_tile(std::span<const Product> products, std::int64_t strips, const Hardware& hardware);

/// How the rows of experts are cut.
struct Strips {
  int tokens;
  std::int64_t likely;
  std::int64_t most;
};

Strips strips_of(const RoutedProduct& routed, int expected_rows);

}  // namespace blockscale::plan::narrow
