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

/// How the kernel quantizes the tokens of a launch's products, which all have the same size.
struct Quantizing {
  int cluster;
  int copies;               ///< Clusters take them in turn, so that few write to the same place.
  std::int64_t copy_bytes;  ///< The tokens in BF16, and then a word for each warp of a cluster.

  /// For each product.
  [[nodiscard]] std::int64_t bytes() const { return copies * copy_bytes; }
};

Quantizing share_quantizing(std::span<const Product> products);

/// How the rows of experts are cut.
struct Strips {
  int tokens;
  std::int64_t likely;
  std::int64_t most;
};

Strips strips_of(const RoutedProduct& routed, int expected_rows);

}  // namespace blockscale::plan::narrow
