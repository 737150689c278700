// The planner of the mma.sync kernel, which any GPU runs. In both of its forms a warp has a tile of 32 weight rows.
//   narrow: up to 16 tokens. Warps may share a tile's K, so each has its own tokens.
//   tiled: up to 64 tokens, which the warps of a block share.
#pragma once

#include "format/experts.hpp"
#include "format/input.hpp"
#include "plan/backend.hpp"
#include "plan/expansion.hpp"

namespace blockscale::plan::sm80 {

inline constexpr int kTileRows = 32;
inline constexpr int kNarrowWarps = 8;
inline constexpr int kTiledWarps = 4;
inline constexpr int kTiledTokens = 64;
inline constexpr int kResidentBlocks = 2;

constexpr int most_warps(int tokens) { return tokens > kNarrowTokens ? kTiledWarps : kNarrowWarps; }

/// The least that any of the GPUs gives a block.
inline constexpr int kMostSharedBytes = 99 * 1024;

/// A warp's sums, with padding that spreads its stores over all banks.
inline constexpr int kPartStride = kTileRows + 4;

/// Two slots of tokens, for each warp or for all. At the end, the same memory holds the warps' sums.
constexpr int shared_bytes(Scheme scheme, int tokens, int warps) {
  const int slots = tokens > kNarrowTokens ? 2 : 2 * warps;
  return tokens * std::max(slots * kStageK * (uses_fp8_cores(scheme) ? 1 : 2), warps * kPartStride * 4);
}

/// What each block of a launch has.
struct Block {
  int tokens;        ///< 8, 16 or kTiledTokens.
  int warps_a_tile;  ///< A power of two.
  int warps = most_warps(tokens);

  [[nodiscard]] constexpr int rows() const { return warps / warps_a_tile * kTileRows; }
};

/// Whether, with no wide kernel at hand, narrow blocks are quicker than tiled ones even for more than 16 tokens.
bool suits_narrow(std::span<const Product> products, const Hardware& hardware);

/// For one launch.
Block block_of(std::span<const Product> products, Kernel kernel, const Hardware& hardware);
Block block_of(const RoutedProduct& routed, Kernel kernel, int expected_rows, const Hardware& hardware);

/// The most strips of tokens that the experts can have together.
std::int64_t most_strips(const RoutedProduct& routed, int tokens);

// The narrow form can quantize the tokens of a launch's products, which all have the same size.

/// Whether each warp does so for itself, a stage at a time. Otherwise a cluster first does so in the workspace.
bool rounds_stages(std::span<const Product> products, const Input& input);

struct Quantizing {
  int copies;               ///< Clusters take them in turn, so that few write to the same place.
  std::int64_t copy_bytes;  ///< The tokens in BF16, and then a word for each warp of a cluster.

  /// For each product.
  [[nodiscard]] std::int64_t bytes() const { return copies * copy_bytes; }
};

Quantizing share_quantizing(std::span<const Product> products);

inline constexpr int kRunsAtOnce = 4;  ///< That a thread loads to quantize.

/// The blocks that share that work.
int quantizing_cluster(std::span<const Product> products, const Block& block, const Hardware& hardware);

}  // namespace blockscale::plan::sm80
