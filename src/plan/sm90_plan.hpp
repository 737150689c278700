// The planner of the wide sm90 kernel: tile shapes, schedule and shared memory, from sizes alone.
#pragma once

#include <algorithm>
#include <string>

#include "plan/backend.hpp"
#include "plan/expansion.hpp"
#include "plan/schedule.hpp"

// The kernel computes the transpose of the output. It calls rows of b "weight rows" and rows of a "tokens".
namespace blockscale::plan::sm90 {

inline constexpr int kTileRows = 128;
inline constexpr int kMaxTokens = 256;

inline constexpr int kSharedBytes = 226 * 1024;  ///< Leaves the 1 KB that a block of the expansion kernel reserves.
inline constexpr int kBarrierBytes = 256;
inline constexpr int kMaxSlots = 8;

/// What the planner and the loaders know of a scheme's main loop. Sizes are those of one stage.
struct SchemeTraits {
  int row_bytes;     ///< The codes of a weight row.
  int token_bytes;   ///< The values of a token.
  int scale_bytes;   ///< The scales of a tile.
  int width_step;    ///< The loop is compiled for the numbers of tokens that are multiples of this.
  int fixed_cycles;  ///< What a stage costs however few tokens it has.
};

constexpr SchemeTraits traits_of(Scheme scheme) {
  constexpr std::array<SchemeTraits, kSchemes> kTraits{{
      {64, 256, 1024, 8, 590},
      {64, 256, 1024, 16, 640},
      {64, 256, 512, 16, 680},
      {96, 256, 512, 16, 880},
      {128, 256, 512, 32, 880},
      {128, 256, 512, 16, 760},
      {128, 256, 0, 32, 450},
      {128, 128, 0, 16, 300},
      {128, 128, 1024, 16, 320},
      {128, 128, 1536, 64, 340},
  }};
  return kTraits[static_cast<int>(scheme)];
}

struct Problem {
  std::int32_t m;
  std::int32_t n;
  std::int32_t stages;

  bool operator==(const Problem&) const = default;
};

/// How one group is cut: into strips of tokens, and bands of kTileRows weight rows.
struct Tiling {
  /// Tiles that run together should share tokens as well as weights, so strips are taken this many at a time.
  static constexpr int kStripsAtOnce = 16;

  std::int32_t tokens;
  std::int32_t strips;
  std::int32_t bands;
  std::int32_t stages;

  struct Place {
    int strip;
    int band;
  };

  [[nodiscard]] BLOCKSCALE_INLINE Place place_of(unsigned tile) const {
    const unsigned first = strips <= kStripsAtOnce ? 0 : tile / (kStripsAtOnce * bands) * kStripsAtOnce;
    const unsigned within = tile - first * bands;
    const unsigned width = std::min<unsigned>(+kStripsAtOnce, strips - first);
    return {static_cast<int>(first + within % width), static_cast<int>(within / width)};
  }
};

/// A team's shared memory, sized for the widest of its tiles: a ring of tokens, one of weights' codes, one of scales,
/// and at the very end the barriers. Codes and scales share their barriers.
struct SharedLayout {
  std::uint8_t octets;
  std::uint8_t token_slots;
  std::uint8_t weight_slots;

  [[nodiscard]] constexpr int token_slot_bytes(const SchemeTraits& traits) const {
    return octets * kOctet * traits.token_bytes;
  }
  [[nodiscard]] constexpr int codes_offset(const SchemeTraits& traits) const {
    return token_slots * token_slot_bytes(traits);
  }
  [[nodiscard]] constexpr int bytes(const SchemeTraits& traits) const {
    return codes_offset(traits) + weight_slots * weight_slot_bytes(traits) + kBarrierBytes;
  }

  /// A slot of weights holds its codes and then its scales. Swizzled codes must start at a multiple of 1 KB.
  static constexpr int weight_slot_bytes(const SchemeTraits& traits) {
    return kTileRows * traits.row_bytes + round_up(traits.scale_bytes, 1024);
  }
};

struct Plan {
  Schedule schedule;  ///< Of clusters, if tiles are cut along K. Each then has one tile.
  std::array<Tiling, kMaxGroups> tilings;
  std::array<SharedLayout, Schedule::kMaxTeams> layouts;
  std::int32_t cluster;  ///< The blocks that share a tile, each summing a part of K.
  std::int64_t cycles;   ///< The model's estimate.
};

/// Plans one launch: from 1 to kMaxGroups problems, with no size of 0.
Plan make_plan(std::span<const Problem> problems, Scheme scheme, const Hardware& hardware, const GemmOptions& options);

/// The same, remembering this thread's recent answers. The result lasts until the thread's next call.
const Plan& cached_plan(std::span<const Problem> problems, Scheme scheme, const Hardware& hardware,
                        const GemmOptions& options);

/// Calls visit(products, plan) for each launch of a pass.
template <class Visit>
void for_each_launch(std::span<const Product> products, const Route& route, const Hardware& hardware,
                     const GemmOptions& options, Visit visit) {
  for_each_share(products, [&](std::span<const Product> launched) {
    std::array<Problem, kMaxGroups> problems{};
    std::ranges::transform(launched, problems.begin(), [&](const Product& product) {
      return Problem{product.a.rows, product.b.rows, stage_count(product.a.cols) * (route.splits ? 2 : 1)};
    });
    visit(launched, cached_plan({problems.data(), launched.size()}, route.scheme, hardware, options));
  });
}

std::string describe(const Plan& plan, std::span<const Product> products);

}  // namespace blockscale::plan::sm90
