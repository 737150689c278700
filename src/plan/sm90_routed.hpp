// The schedule of the wide kernel for experts. The host lists ways to cut their rows, and the kernel, which can read
// how many each has, takes the cheapest.
#pragma once

#include "plan/routed_plan.hpp"
#include "plan/sm90_plan.hpp"

namespace blockscale::plan::sm90 {

inline constexpr int kMaxExperts = 256;  ///< In one launch.
inline constexpr int kMaxRounds = 256;   ///< The tiles of one block in one launch.
inline constexpr int kExpertTableBytes = 16 * kMaxRounds;

/// An expert's rows of a are cut into pieces, and a tile is one piece by one part of b.
struct Cut {
  struct OfA {
    std::int32_t rows;  ///< The most in a piece.
    Divisor by_rows;
  };
  struct OfB {
    std::int32_t rows;
    std::uint32_t parts;
    float parts_a_block;
    Divisor by_parts;
  };

  const OfA& a;
  const OfB& b;
};

/// The bounds on a tile's tokens: one for each warp that multiplies.
inline constexpr std::array kCutSizes{256, 224, 192, 160, 128, 96, 64, 32};

/// Only the operand that is the tokens differs from cut to cut. The two lie apart, so that a block reads few lines.
struct Cuts {
  Divisor by_blocks;
  Divisor by_stages;
  std::array<Cut::OfA, kCutSizes.size()> of_a;
  std::array<Cut::OfB, kCutSizes.size()> of_b;
  /// By the octets of the widest tile, less one.
  std::array<SharedLayout, kMaxTokens / kOctet> layouts;

  /// From the largest tiles down.
  [[nodiscard]] BLOCKSCALE_INLINE Cut at(unsigned index, Scheme scheme) const {
    return {of_a[is_fp8_pair(scheme) ? 0 : index], of_b[is_fp8_pair(scheme) ? index : 0]};
  }
};

Cuts cuts_of(const RoutedPlan& plan, int blocks);

/// The most tiles that a block can get with the first cut, if a launch has this many experts.
std::int64_t most_rounds(const RoutedPlan& plan, const Cuts& cuts, int experts, int blocks);

/// Expanded tokens are copied by octets, so an expert's first piece starts with up to seven rows of its neighbour's.
BLOCKSCALE_INLINE constexpr int first_copied_row(Scheme scheme, int first_row) {
  return reads_a_in_place(scheme) ? first_row : first_row & -kOctet;
}

struct Pieces {
  unsigned count;
  unsigned rows;  ///< Of each but the last.
};

BLOCKSCALE_INLINE Pieces pieces_of(Rows rows, const Cut& cut, Scheme scheme, unsigned width_step) {
  const unsigned copied = rows.count == 0 ? 0 : rows.first + rows.count - first_copied_row(scheme, rows.first);
  const unsigned count = cut.a.by_rows.divide(copied + cut.a.rows - 1);
  if (is_fp8_pair(scheme)) return {count, kTileRows};
  return {count, cut.a.rows - small_quotient(count * cut.a.rows - copied, count) / width_step * width_step};
}

/// Deals out tiles that are sorted from the dearest down. Every other round runs backwards. In the last few rounds,
/// the blocks that get one tile more than the others take the cheapest. They are the first, which start soonest.
struct Deal {
  unsigned rounds;  ///< That every block has.
  unsigned extra;   ///< The blocks that have one more.

  [[nodiscard]] BLOCKSCALE_INLINE unsigned rounds_of(unsigned block) const { return rounds + (block < extra ? 1 : 0); }

  [[nodiscard]] BLOCKSCALE_INLINE unsigned tile(unsigned round, unsigned block, unsigned blocks) const {
    const unsigned shared = rounds < 2 ? 0 : (rounds - 2) / 2 * 2;
    const bool has_extra = block < extra;
    unsigned first = 0;
    if (round >= shared) {
      first = shared * blocks + (has_extra ? (rounds - shared) * (blocks - extra) : 0);
      round -= shared;
      block -= has_extra ? 0 : extra;
      blocks = has_extra ? extra : blocks - extra;
    }
    return first + round * blocks + (round % 2 == 0 ? block : blocks - 1 - block);
  }
};

/// The cycles of a cut's tiles.
struct Tally {
  float mean;  ///< For a block.
  float cheapest;
  float dearest;

  /// The busiest block's, roughly. At least `b_parts` tiles are the dearest.
  [[nodiscard]] BLOCKSCALE_INLINE float busiest(const Deal& deal, unsigned blocks, unsigned b_parts) const {
    const auto most = static_cast<float>(deal.rounds + (deal.extra != 0 ? 1 : 0));
    const float with_dearest = b_parts > blocks - deal.extra ? most : std::max(static_cast<float>(deal.rounds), 1.0F);
    return std::max({1.04F * mean, most * cheapest, dearest + (with_dearest - 1) * cheapest});
  }
};

}  // namespace blockscale::plan::sm90
