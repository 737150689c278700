// Which thread block of a persistent kernel computes which tile. The host packs it, and the kernel reads it.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <span>

#include "format/portable.hpp"

namespace blockscale::plan {

/// The groups of one launch. Their descriptions travel as kernel arguments.
inline constexpr int kMaxGroups = 16;

/// Cuts groups into as few launches as will hold them, evenly, and calls visit(groups) for each.
template <class Group, class Visit>
void for_each_share(std::span<const Group> groups, Visit visit) {
  for (std::size_t launches = ceil_div(groups.size(), kMaxGroups); launches > 0; --launches) {
    const std::span<const Group> launched = groups.first(ceil_div(groups.size(), launches));
    visit(launched);
    groups = groups.subspan(launched.size());
  }
}

/// Blocks form teams. A team works through its runs in order, its blocks taking adjacent tiles of the run's group:
///
///     team of 3 blocks, run {first_tile 10, rounds 2}:   block 0: 10, 13   block 1: 11, 14   block 2: 12, 15
///
/// So the size of a schedule depends on the number of groups, and not on the number of tiles.
struct Schedule {
  static constexpr int kMaxBlocks = 192;
  static constexpr int kMaxTeams = 3 * kMaxGroups;
  static constexpr int kMaxRuns = 7 * kMaxGroups;

  struct Team {
    std::uint8_t first_block;
    std::uint8_t blocks;
    std::uint8_t first_run;
    std::uint8_t end_run;
  };
  struct Run {
    std::int32_t group;
    std::int32_t first_tile;
    std::int32_t rounds;
  };

  int block_count;
  int team_count;
  std::array<std::uint8_t, kMaxBlocks> team_of_block;
  std::array<Team, kMaxTeams> teams;
  std::array<Run, kMaxRuns> runs;

  /// Rounds of the first group, for a kernel that knows their tiles and where they end.
  static Schedule of_rounds(int blocks) {
    return {blocks < kMaxBlocks ? blocks : kMaxBlocks,
            1,
            {},
            {{{0, 0, 0, 1}}},
            {{{0, 0, std::numeric_limits<std::int32_t>::max()}}}};
  }

  /// One team, for whole rounds of the first group's tiles. It has at most kMaxBlocks.
  static Schedule of_tiles(std::int32_t first, int blocks, std::int32_t rounds) {
    return {blocks, 1, {}, {{{0, static_cast<std::uint8_t>(blocks), 0, 1}}}, {{{0, first, rounds}}}};
  }
};

/// Steps through the tiles of one block, which has at least one.
class TileWalk {
 public:
  /// It reads nothing yet.
  BLOCKSCALE_INLINE TileWalk(const Schedule& schedule, int block, int round = 0)
      : schedule_(schedule), block_(block), round_(round) {}

  // For a kernel that has a schedule of its own, and may start at any round.
  [[nodiscard]] BLOCKSCALE_INLINE int round() const { return round_; }
  BLOCKSCALE_INLINE int next_round() { return ++round_; }

  [[nodiscard]] BLOCKSCALE_INLINE int group() const { return run().group; }

  [[nodiscard]] BLOCKSCALE_INLINE int tile() const {
    return run().first_tile + round_ * team().blocks + block_ - team().first_block;
  }

  /// Returns false after the last tile.
  BLOCKSCALE_INLINE bool advance() {
    if (++round_ < run().rounds) return true;
    round_ = 0;
    return team().first_run + ++runs_done_ < team().end_run;
  }

 private:
  [[nodiscard]] BLOCKSCALE_INLINE const Schedule::Team& team() const {
    return schedule_.teams[schedule_.team_of_block[block_]];
  }
  [[nodiscard]] BLOCKSCALE_INLINE const Schedule::Run& run() const {
    return schedule_.runs[team().first_run + runs_done_];
  }

  const Schedule& schedule_;
  int block_;
  int runs_done_ = 0;
  int round_;
};

/// A group's tiles, all of one cost.
struct Workload {
  std::int32_t tiles;
  std::int64_t cost;  ///< Positive.
};

/// Shares out the tiles of at most kMaxGroups groups among at most `blocks` blocks. Returns the busiest one's cost.
/// If that cannot be less than `to_beat`, it gives up early, leaves `schedule` unusable and returns `to_beat`.
std::int64_t balance(std::span<const Workload> groups, int blocks, Schedule& schedule,
                     std::int64_t to_beat = std::numeric_limits<std::int64_t>::max());

/// No schedule's busiest block costs less than this.
std::int64_t least_cost(std::span<const Workload> groups, int blocks);

}  // namespace blockscale::plan
