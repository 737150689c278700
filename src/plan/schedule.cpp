// Bin packing: a search for the least capacity at which first-fit decreasing needs no more blocks than there are.
#include "plan/schedule.hpp"

#include <algorithm>
#include <numeric>

namespace blockscale::plan {
namespace {

constexpr std::int64_t kNoFit = -1;

/// Fills one block, dearest tiles first, then repeats that filling on as many blocks as the tiles allow: a team.
/// Returns the busiest block's cost, or kNoFit.
std::int64_t pack(std::span<const Workload> groups, std::span<const int> dearest_first, std::int64_t capacity,
                  int blocks, Schedule& schedule) {
  std::array<std::int32_t, kMaxGroups> dealt{};
  std::int64_t busiest = 0;
  int runs = 0;
  schedule.block_count = schedule.team_count = 0;
  while (true) {
    const int first_run = runs;
    std::int64_t room = capacity;
    int size = Schedule::kMaxBlocks + 1;
    for (const int g : dearest_first) {
      const std::int32_t left = groups[g].tiles - dealt[g];
      if (left == 0 || groups[g].cost > room) continue;
      if (runs == Schedule::kMaxRuns) return kNoFit;
      const auto rounds = static_cast<std::int32_t>(std::min<std::int64_t>(left, room / groups[g].cost));
      schedule.runs[runs++] = {g, dealt[g], rounds};
      room -= rounds * groups[g].cost;
      size = std::min(size, left / rounds);
    }
    if (runs == first_run) return busiest;
    if (schedule.team_count == Schedule::kMaxTeams || schedule.block_count + size > blocks) return kNoFit;

    for (int r = first_run; r < runs; ++r) dealt[schedule.runs[r].group] += schedule.runs[r].rounds * size;
    std::fill_n(&schedule.team_of_block[schedule.block_count], size, schedule.team_count);
    schedule.teams[schedule.team_count++] = {static_cast<std::uint8_t>(schedule.block_count),
                                             static_cast<std::uint8_t>(size), static_cast<std::uint8_t>(first_run),
                                             static_cast<std::uint8_t>(runs)};
    schedule.block_count += size;
    busiest = std::max(busiest, capacity - room);
  }
}

}  // namespace

std::int64_t least_cost(std::span<const Workload> groups, int blocks) {
  std::int64_t total = 0;
  std::int64_t least = 0;
  for (const Workload& group : groups) {
    total += group.tiles * group.cost;
    least = std::max(least, ceil_div(group.tiles, blocks) * group.cost);
  }
  return std::max(least, ceil_div(total, blocks));
}

std::int64_t balance(std::span<const Workload> groups, int blocks, Schedule& schedule, std::int64_t to_beat) {
  blocks = std::min(blocks, Schedule::kMaxBlocks);
  std::array<int, kMaxGroups> storage{};
  const std::span order(storage.data(), groups.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](int x, int y) { return std::pair(-groups[x].cost, x) < std::pair(-groups[y].cost, y); });

  std::int64_t low = least_cost(groups, blocks);
  if (to_beat / 2 < low && pack(groups, order, to_beat - 1, blocks, schedule) == kNoFit) return to_beat;
  std::int64_t high = pack(groups, order, low, blocks, schedule);
  for (std::int64_t step = low / 16 + 1; high == kNoFit; step *= 2) {
    high = pack(groups, order, low + step, blocks, schedule);
    if (high == kNoFit) low += step;
  }
  // A cost model is not good to 1%, so the search stops there.
  while (high - low > high / 100 + 1) {
    const std::int64_t middle = (low + high) / 2;
    Schedule trial;
    const std::int64_t cost = pack(groups, order, middle, blocks, trial);
    if (cost == kNoFit) {
      low = middle;
    } else {
      high = cost;
      schedule = trial;
    }
  }
  return high;
}

}  // namespace blockscale::plan
