#include "plan/sm90_plan.hpp"

#include <algorithm>
#include <limits>
#include <sstream>
#include <vector>

namespace blockscale::plan::sm90 {
namespace {

// The cost model, in cycles of one multiprocessor, fitted to an H100.

/// Decoding and wgmma overlap only in part, so a stage costs some of each until a tile is wide enough to hide it.
std::int64_t stage_cycles(int bands, int tokens) {
  const int tensor_cores = 8 * bands * tokens;
  return bands == 1 ? std::max(tensor_cores * 17 / 16, tensor_cores * 9 / 16 + 590) : tensor_cores * 3 / 4 + 880;
}

/// A tile also pays to start its loop, and to store its results.
std::int64_t tile_cycles(const Tiling& tiling) {
  return tiling.stages * stage_cycles(tiling.bands, tiling.tokens) + 800 +
         std::int64_t{12} * tiling.bands * tiling.tokens;
}

Workload workload(const Problem& problem, const Tiling& tiling) {
  return {tiling.strips * ceil_div(problem.n, tiling.bands * kBandRows), tile_cycles(tiling)};
}

/// Cuts the tokens into equal strips of at most `widest`.
Tiling cut(const Problem& problem, int bands, int widest) {
  const int strips = ceil_div(problem.m, widest);
  return {bands, round_up(ceil_div(problem.m, strips), kOctet), strips,
          static_cast<std::int32_t>(stage_count(problem.k))};
}

/// A way to cut every group of a launch.
struct Candidate {
  std::array<Tiling, kMaxGroups> tilings{};
  std::array<Workload, kMaxGroups> workloads{};

  [[nodiscard]] std::int64_t work(std::size_t g) const { return workloads[g].tiles * workloads[g].cost; }
};

/// Cuts every group into tiles of at most `area` tokens times bands, unless the hint says otherwise.
Candidate cut_all(std::span<const Problem> problems, int area, int bands, const TileHint& hint) {
  if (hint.weight_rows != 0) bands = hint.weight_rows / kBandRows;
  const int widest = hint.tokens != 0 ? std::min(hint.tokens, kMaxTokens / bands) : area / bands;
  Candidate candidate;
  for (std::size_t g = 0; g < problems.size(); ++g) {
    candidate.tilings[g] = cut(problems[g], bands, std::max(kOctet, widest / kOctet * kOctet));
    candidate.workloads[g] = workload(problems[g], candidate.tilings[g]);
  }
  return candidate;
}

/// Takes the candidate into the plan if it is quicker. The model leaves out memory traffic, which smaller tiles add
/// to, so it must win clearly.
void consider(const Candidate& candidate, std::size_t groups, int multiprocessors, Plan& plan) {
  const std::span workloads(candidate.workloads.data(), groups);
  const std::int64_t to_beat = plan.cycles - plan.cycles / 32;
  if (least_cost(workloads, multiprocessors) >= to_beat) return;
  Schedule schedule{};
  const std::int64_t cycles = balance(workloads, multiprocessors, schedule, to_beat);
  if (cycles >= to_beat) return;
  plan.schedule = schedule;
  plan.tilings = candidate.tilings;
  plan.cycles = cycles;
}

SharedLayout lay_out(int bands, int tokens) {
  SharedLayout layout{static_cast<std::uint8_t>(tokens / kOctet), static_cast<std::uint8_t>(bands), 2, 1};
  const auto grow = [&](std::uint8_t& slots) {
    ++slots;
    if (slots > kMaxSlots || layout.bytes() > kSharedBytes) --slots;
  };
  // A slot of weights is free again as soon as it is in registers, a stage sooner than a slot of tokens.
  for (int i = 0; i < kMaxSlots; ++i) {
    grow(layout.weight_slots);
    grow(layout.token_slots);
  }
  return layout;
}

void lay_out_teams(Plan& plan) {
  for (int t = 0; t < plan.schedule.team_count; ++t) {
    const Schedule::Team& team = plan.schedule.teams[t];
    int bands = 0;
    int tokens = 0;
    for (int r = team.first_run; r < team.end_run; ++r) {
      const Tiling& tiling = plan.tilings[plan.schedule.runs[r].group];
      bands = std::max(bands, tiling.bands);
      tokens = std::max(tokens, tiling.tokens);
    }
    plan.layouts[t] = lay_out(bands, tokens);
  }
}

}  // namespace

Plan make_plan(std::span<const Problem> problems, int multiprocessors, const TileHint& hint) {
  Plan plan{};
  plan.cycles = std::numeric_limits<std::int64_t>::max();
  // Large tiles are the least work, and small ones share out more evenly: try each size, and keep the quickest.
  for (const int area : {256, 224, 192, 160, 128, 112, 96, 80, 64, 48, 32, 16}) {
    const Candidate one_band = cut_all(problems, area, 1, hint);
    Candidate least_work = cut_all(problems, area, kMaxBands, hint);
    std::int64_t total = 0;
    for (std::size_t g = 0; g < problems.size(); ++g) {
      if (one_band.work(g) <= least_work.work(g)) {
        least_work.tilings[g] = one_band.tilings[g];
        least_work.workloads[g] = one_band.workloads[g];
      }
      total += least_work.work(g);
    }
    if (total / multiprocessors >= plan.cycles) break;  // smaller tiles are more work still
    consider(one_band, problems.size(), multiprocessors, plan);
    consider(least_work, problems.size(), multiprocessors, plan);
  }
  lay_out_teams(plan);
  return plan;
}

const Plan& cached_plan(std::span<const Problem> problems, int multiprocessors, const TileHint& hint) {
  struct Entry {
    std::vector<Problem> problems;
    int multiprocessors = 0;
    TileHint hint;
    Plan plan{};
  };
  thread_local std::vector<Entry> entries(32);
  thread_local std::size_t oldest = 0;
  for (const Entry& entry : entries) {
    if (std::ranges::equal(entry.problems, problems) && entry.multiprocessors == multiprocessors &&
        entry.hint == hint) {
      return entry.plan;
    }
  }
  Entry& entry = entries[oldest++ % entries.size()];
  entry = {{problems.begin(), problems.end()}, multiprocessors, hint, make_plan(problems, multiprocessors, hint)};
  return entry.plan;
}

std::string describe(const Plan& plan, std::span<const Group> groups) {
  std::ostringstream text;
  text << "sm90: a launch of " << plan.schedule.block_count << " blocks, about " << plan.cycles << " cycles\n";
  for (std::size_t g = 0; g < groups.size(); ++g) {
    const Problem problem = problem_of(groups[g]);
    const Tiling& tiling = plan.tilings[g];
    text << "  M=" << problem.m << " N=" << problem.n << " K=" << problem.k << ": " << workload(problem, tiling).tiles
         << " tiles of " << tiling.bands * kBandRows << " weight rows by " << tiling.tokens << " tokens\n";
  }
  return text.str();
}

}  // namespace blockscale::plan::sm90
