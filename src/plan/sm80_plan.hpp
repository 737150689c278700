// The planner of the mma.sync kernel, which any GPU runs. In both of its forms a warp has a tile of 32 weight rows.
//   narrow: up to 16 tokens. Warps may share a tile's K, so each has its own tokens.
//   tiled: up to 64 tokens, which the warps of a block share.
#pragma once

#include <bit>

#include "format/experts.hpp"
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
constexpr int shared_bytes(int token_bits, int tokens, int warps) {
  const int slots = tokens > kNarrowTokens ? 2 : 2 * warps;
  return tokens * std::max(slots * kStageK * token_bits / 8, warps * kPartStride * 4);
}

/// The last blocks of experts run while the GPU empties. So that they end sooner, each is replaced by `1 << shift`, in
/// which as many times the warps share a tile.
struct Tail {
  std::uint32_t blocks = 0;
  int shift = 0;

  [[nodiscard]] constexpr std::uint32_t added() const { return (blocks << shift) - blocks; }
};

/// What each block of a launch has.
struct Block {
  int tokens;        ///< 8, 16 or kTiledTokens.
  int warps_a_tile;  ///< A power of two.
  int warps = most_warps(tokens);
  int cluster = 1;  ///< The blocks that hold their tiles' tokens between them: a power of two, up to warps_a_tile.
  std::int64_t lines = 0;  ///< The most lines of tokens that one of those needs.
  Tail tail = {};

  /// The blocks for each strip of tokens.
  [[nodiscard]] constexpr int bands(int weight_rows) const {
    return round_up(ceil_div(weight_rows, warps / warps_a_tile * kTileRows), cluster);
  }
};

/// A line is one stage of one token. A block holds a power of two of them for each stage.
constexpr std::int64_t lines_of(int tokens, int k) {
  return std::int64_t{std::bit_ceil<unsigned>(tokens)} * stage_count(k);
}

inline constexpr int kFewLines = 128;  ///< A block converts this many in less time than a launch or a cluster costs.
inline constexpr int kHeldRuns = 4;    ///< That a thread converts at a time, each a quarter of a line.

inline constexpr int kMostLines = 32 * kNarrowWarps * kHeldRuns / 4;

/// Whether tokens lie in shared memory as FP8, and not in 16 bits.
constexpr bool has_fp8_slots(const Route& route) {
  return is_fp8_pair(route.scheme) || route.conversion == Conversion::widened;
}

int shared_bytes(const Route& route, const Block& block);

/// Whether, with no wide kernel at hand, narrow blocks are quicker than tiled ones even for more than 16 tokens.
bool suits_narrow(std::span<const Product> products, const Hardware& hardware);

/// For one launch.
Block block_of(std::span<const Product> products, const Route& route, const Hardware& hardware);
Block block_of(const RoutedProduct& routed, Kernel kernel, int expected_rows, const Hardware& hardware);

/// The most strips of tokens that the experts can have together.
std::int64_t most_strips(const RoutedProduct& routed, int tokens);

}  // namespace blockscale::plan::sm80
