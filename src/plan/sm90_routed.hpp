// The schedule of the wide kernel for experts. The host lists ways to cut their rows, and the kernel, which can read
// how many each has, takes the cheapest.
#pragma once

#include "plan/routed_plan.hpp"
#include "plan/sm90_plan.hpp"

namespace blockscale::plan::sm90 {

inline constexpr int kMaxExperts = 256;  ///< In one launch.
inline constexpr int kExpertTableBytes = 16 * kMaxExperts;

/// An expert's rows of a are cut into pieces, and a tile is one piece by one part of b.
struct Cut {
  std::int32_t a_rows;  ///< The most in a piece.
  std::int32_t b_rows;
  std::uint32_t b_parts;
  Divisor by_b_parts;
};

struct Cuts {
  std::array<Cut, kTileSizes.size()> cuts;  ///< From the largest tiles down.
  /// By the octets of the widest tile, less one.
  std::array<SharedLayout, kMaxTokens / kOctet> layouts;
};

Cuts cuts_of(const RoutedPlan& plan);

/// Expanded tokens are copied by octets, so an expert's first piece starts with up to seven rows of its neighbour's.
BLOCKSCALE_INLINE constexpr int first_copied_row(Scheme scheme, int first_row) {
  return uses_fp8_cores(scheme) ? first_row : first_row / kOctet * kOctet;
}

struct Pieces {
  unsigned count;
  unsigned rows;  ///< Of each but the last.
};

BLOCKSCALE_INLINE constexpr Pieces pieces_of(Rows rows, const Cut& cut, Scheme scheme, unsigned width_step) {
  if (rows.count == 0) return {};
  const unsigned copied = rows.first + rows.count - first_copied_row(scheme, rows.first);
  const unsigned count = (copied + cut.a_rows - 1) / cut.a_rows;
  return {count, uses_fp8_cores(scheme) ? kTileRows : round_up((copied + count - 1) / count, width_step)};
}

/// The tiles of one cut, for all experts.
struct Tally {
  float tiles;
  float cycles;
  float cheapest;
  float dearest;

  /// The busiest block's cycles. Tiles are dealt from the dearest down, so a last round that is short has cheap ones.
  [[nodiscard]] BLOCKSCALE_INLINE float busiest(float blocks) const {
    const float share = 1.0F / blocks;
    const float gaps = std::ceil((tiles - 0.5F) * share) * blocks - tiles;
    return std::max(dearest, (cycles + gaps * cheapest) * share);
  }
};

}  // namespace blockscale::plan::sm90
