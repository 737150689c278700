#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "plan/backend.hpp"
#include "plan/sm90_plan.hpp"

namespace blockscale::plan {
namespace {

using sm90::Problem;

constexpr int kH100 = 132;

/// Sizes spread evenly over their logarithm, from a fixed seed.
class Sizes {
 public:
  int up_to(int most) { return static_cast<int>(std::pow(most + 1, std::uniform_real_distribution()(random_))); }

  std::vector<Problem> problems() {
    std::vector<Problem> problems(up_to(kMaxGroups));
    for (Problem& problem : problems) problem = {up_to(3000), up_to(20000), 16 * (up_to(600) - 1)};
    return problems;
  }

 private:
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): a failure must repeat
};

/// Visits the tiles as the kernel does: each exactly once, and each within its block's shared memory.
void expect_sound(const sm90::Plan& plan, std::span<const Problem> problems, int multiprocessors) {
  std::vector<std::vector<int>> visits;
  for (std::size_t g = 0; g < problems.size(); ++g) {
    const sm90::Tiling& tiling = plan.tilings[g];
    ASSERT_EQ(tiling.strips, ceil_div(problems[g].m, tiling.tokens));
    ASSERT_EQ(tiling.tokens % kOctet, 0);
    ASSERT_LE(tiling.tokens * tiling.bands, sm90::kMaxTokens);
    visits.emplace_back(tiling.strips * ceil_div(problems[g].n, tiling.bands * sm90::kBandRows));
  }
  ASSERT_LE(plan.schedule.block_count, multiprocessors);
  for (int block = 0; block < plan.schedule.block_count; ++block) {
    const sm90::SharedLayout& layout = plan.layouts[plan.schedule.team_of_block[block]];
    ASSERT_LE(layout.bytes(), sm90::kSharedBytes);
    ASSERT_GE(std::min(layout.token_slots, layout.weight_slots), 2);
    ASSERT_LE(std::max(layout.token_slots, layout.weight_slots), sm90::kMaxSlots);
    TileWalk walk(plan.schedule, block);
    do {
      ++visits.at(walk.group()).at(walk.tile());
      ASSERT_LE(plan.tilings[walk.group()].tokens, layout.octets * kOctet);
      ASSERT_LE(plan.tilings[walk.group()].bands, layout.bands);
    } while (walk.advance());
  }
  for (const std::vector<int>& group : visits) ASSERT_EQ(group, std::vector<int>(group.size(), 1));
}

TEST(Plan, CoversEveryTileOnceOnAnyGpu) {
  Sizes sizes;
  for (int i = 0; i < 2000; ++i) {
    const std::vector<Problem> problems = sizes.problems();
    const int multiprocessors = std::array{kH100, 114, 16, 1, 300}[i % 5];
    const TileHint hint = i % 3 == 0 ? TileHint{i % 2 * 256, sizes.up_to(300)} : TileHint{};
    SCOPED_TRACE(i);
    ASSERT_NO_FATAL_FAILURE(expect_sound(sm90::make_plan(problems, multiprocessors, hint), problems, multiprocessors));
  }
}

TEST(Plan, NoBlockHasMuchMoreThanItsShare) {
  Sizes sizes;
  for (int i = 0; i < 5000; ++i) {
    std::vector<Workload> groups(i % 2 == 0 ? kMaxGroups : sizes.up_to(kMaxGroups));
    for (Workload& group : groups) group = {sizes.up_to(5000), 1000 + sizes.up_to(100'000)};
    Schedule schedule{};
    const auto busiest = static_cast<double>(balance(groups, kH100, schedule));
    const auto dearest = static_cast<double>(std::ranges::max(groups, {}, &Workload::cost).cost);
    ASSERT_LE(busiest, 1.02 * (static_cast<double>(least_cost(groups, kH100)) + dearest)) << i;
  }
}

TEST(Plan, SmallProductsSpreadOverTheGpuAndLargeOnesTakeWideTiles) {
  const std::array<Problem, 1> small{{{384, 3072, 4096}}};
  EXPECT_GT(sm90::make_plan(small, kH100, {}).schedule.block_count, 110);
  const std::array<Problem, 1> large{{{8192, 8192, 8192}}};
  const sm90::Tiling tiling = sm90::make_plan(large, kH100, {}).tilings[0];
  EXPECT_GE(tiling.bands * tiling.tokens, 192);
}

TEST(Plan, TheCacheTellsCallsApart) {
  const std::array<Problem, 1> problem{{{500, 4096, 1024}}};
  EXPECT_EQ(sm90::cached_plan(problem, kH100, {128, 64}).tilings[0].bands, 1);
  EXPECT_EQ(sm90::cached_plan(problem, kH100, {256, 64}).tilings[0].bands, 2);
  EXPECT_LE(sm90::cached_plan(problem, 10, {256, 64}).schedule.block_count, 10);
}

void expect_workspace_within_limit(const std::vector<Shape>& shapes, std::size_t passes_expected) {
  std::vector<Group> groups;
  std::int64_t limit = kPaddingAllowance;
  std::int64_t rows = 0;
  for (const Shape& shape : shapes) {
    groups.push_back({.a = {.shape = shape}, .b = {}, .out = {.shape = {shape.rows, 1}}});
    limit += 2 * shape.rows * shape.cols;
    rows += shape.rows;
  }
  const Passes passes = plan_passes(groups);
  EXPECT_LE(static_cast<std::int64_t>(passes.workspace_bytes), limit);
  EXPECT_EQ(passes.ends.size(), passes_expected);
  for (const Group& group : passes.groups) rows -= group.out.shape.rows;
  EXPECT_EQ(rows, 0);
}

TEST(Plan, TheWorkspaceIsAtMostTheActivationsPlus32MB) {
  expect_workspace_within_limit({{8192, 7168}, {1, 80}}, 1);
  expect_workspace_within_limit(std::vector<Shape>(512, {1, 7168}), 2);
  expect_workspace_within_limit({{1'000'000, 16}}, 5);
}

TEST(Plan, ChoosesABackEndThatRuns) {
  const Hardware h100{0, 90, kH100};
  EXPECT_EQ(choose_backend(Backend::automatic, {}), Backend::cpu);
  EXPECT_EQ(choose_backend(Backend::automatic, h100), Backend::sm90);
  EXPECT_THROW(choose_backend(Backend::cpu, h100), InvalidArgument);
  EXPECT_THROW(choose_backend(Backend::sm90, {}), InvalidArgument);
  EXPECT_THROW(choose_backend(Backend::automatic, {0, 75, 40}), InvalidArgument);
}

}  // namespace
}  // namespace blockscale::plan
