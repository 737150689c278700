// The planner of the sm90 kernel: tile shapes, schedule and shared memory, from sizes alone.
#pragma once

#include <algorithm>
#include <string>

#include "blockscale/gemm.hpp"
#include "format/scale_layout.hpp"
#include "plan/expansion.hpp"
#include "plan/schedule.hpp"

// The kernel computes the transpose of the output. It calls rows of b "weight rows" and rows of a "tokens".
namespace blockscale::plan::sm90 {

inline constexpr int kStageRowBytes = kStageBlocks * Nvfp4::kBlockBytes;
inline constexpr int kStageScaleBytes = kStageBlocks * Interleaved::kRows;  ///< For each 128 rows.

inline constexpr int kBandRows = 128;  ///< A tile has one or two bands of weight rows.
inline constexpr int kMaxBands = 2;
inline constexpr int kMaxTokens = 256;  ///< For one band. The accumulators hold half as many for two.

inline constexpr int kSharedBytes = 226 * 1024;  ///< Leaves the 1 KB that a block of the expansion kernel reserves.
inline constexpr int kBarrierBytes = 128;
inline constexpr int kMaxSlots = 4;  ///< Deeper queues of weights only delay the loads that are needed first.

struct Problem {
  std::int32_t m;
  std::int32_t n;
  std::int32_t k;

  bool operator==(const Problem&) const = default;
};

/// How one group is cut. Tile t is strip t % strips of the tokens, so neighbours read the same weights.
struct Tiling {
  std::int32_t bands;
  std::int32_t tokens;
  std::int32_t strips;
  std::int32_t stages;
};

/// A team's shared memory, sized for the largest of its tiles: the barriers, a ring of tokens and a ring of weights.
struct SharedLayout {
  std::uint8_t octets;
  std::uint8_t bands;
  std::uint8_t token_slots;
  std::uint8_t weight_slots;

  [[nodiscard]] constexpr int token_slot_bytes() const { return octets * kOctetBytes; }
  [[nodiscard]] constexpr int weight_slot_bytes() const {
    return bands * (kBandRows * kStageRowBytes + kStageScaleBytes);
  }
  [[nodiscard]] constexpr int weights_offset() const { return kBarrierBytes + token_slots * token_slot_bytes(); }
  [[nodiscard]] constexpr int bytes() const { return weights_offset() + weight_slots * weight_slot_bytes(); }
};

struct Plan {
  Schedule schedule;
  std::array<Tiling, kMaxGroups> tilings;
  std::array<SharedLayout, Schedule::kMaxTeams> layouts;
  std::int64_t cycles;  ///< The model's estimate.
};

/// Plans one launch: from 1 to kMaxGroups problems, none with an empty output.
Plan make_plan(std::span<const Problem> problems, int multiprocessors, const TileHint& hint);

/// The same, remembering this thread's recent answers. The result lasts until the thread's next call.
const Plan& cached_plan(std::span<const Problem> problems, int multiprocessors, const TileHint& hint);

inline Problem problem_of(const Group& group) {
  return {static_cast<std::int32_t>(group.a.shape.rows), static_cast<std::int32_t>(group.b.shape.rows),
          static_cast<std::int32_t>(group.a.shape.cols)};
}

/// Cuts a call into as few launches as will hold its groups, evenly, and calls visit(groups, plan) for each.
template <class Visit>
void for_each_launch(std::span<const Group> groups, int multiprocessors, const TileHint& hint, Visit visit) {
  for (std::size_t launches = ceil_div(groups.size(), kMaxGroups); launches > 0; --launches) {
    const std::span<const Group> launched = groups.first(ceil_div(groups.size(), launches));
    std::array<Problem, kMaxGroups> problems{};
    std::ranges::transform(launched, problems.begin(), problem_of);
    visit(launched, cached_plan({problems.data(), launched.size()}, multiprocessors, hint));
    groups = groups.subspan(launched.size());
  }
}

std::string describe(const Plan& plan, std::span<const Group> groups);

}  // namespace blockscale::plan::sm90
