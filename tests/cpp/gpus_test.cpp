// What the planner chooses on GPUs other than Hopper, and the guard of Blackwell's back ends.
#include <gtest/gtest.h>

#include <random>

#include "plan/blackwell_plan.hpp"
#include "plan/guard.hpp"
#include "plan/passes.hpp"
#include "plan/routed_plan.hpp"
#include "products.hpp"

namespace blockscale::plan {
namespace {

constexpr Hardware kA100{0, 80, 108};
constexpr Hardware kRtx4090{0, 89, 128};
constexpr Hardware kB200{0, 100, 148};
constexpr Hardware kB300{0, 103, 160};
constexpr Hardware kRtx5090{0, 120, 170};
constexpr Hardware kDgxSpark{0, 121, 48};

Backend backend_of(const Hardware& gpu) { return choose_backend(Backend::automatic, gpu); }

Route route_on(const Hardware& gpu, const Product& one, const GemmOptions& options = {}) {
  return plan_passes({one}, backend_of(gpu), gpu, options).passes.at(0).route;
}

blackwell::Plan plan_on(const Hardware& gpu, const Product& one) {
  return blackwell::make_plan({&one, 1}, route_on(gpu, one).native, gpu, {});
}

Product nvfp4(int m, int n, int k) { return product(Kind::nvfp4, Kind::nvfp4, m, n, k); }

TEST(Gpus, EachGetsItsOwnBackEnd) {
  for (const Hardware& gpu : {kA100, kRtx4090, Hardware{0, 110, 20}}) EXPECT_EQ(backend_of(gpu), Backend::sm80);
  for (const Hardware& gpu : {kB200, kB300}) EXPECT_EQ(backend_of(gpu), Backend::sm100);
  for (const Hardware& gpu : {kRtx5090, kDgxSpark}) EXPECT_EQ(backend_of(gpu), Backend::sm120);
  EXPECT_EQ(choose_backend(Backend::sm80, kB200), Backend::sm80);
  EXPECT_EQ(backend_of({0, 120, 170, {}, true, false}), Backend::sm80);  // built with an older toolkit
  EXPECT_THROW(choose_backend(Backend::sm120, kB200), InvalidArgument);
  EXPECT_THROW(choose_backend(Backend::sm100, {0, 90, 132}), InvalidArgument);
  EXPECT_THROW(choose_backend(Backend::sm90, kRtx4090), InvalidArgument);
}

TEST(Gpus, UnquantizedTokensTakeThePortableKernels) {
  for (const Hardware& gpu : {kA100, kRtx4090, kB200, kRtx5090, kDgxSpark}) {
    const auto kernel = [&](int m, int n, const GemmOptions& options = {}) {
      return route_on(gpu, product(Kind::bfloat16, Kind::nvfp4, m, n, 4096), options).kernel;
    };
    EXPECT_EQ(kernel(16, 4096), Kernel::narrow);
    EXPECT_EQ(kernel(32, 1024), Kernel::narrow);
    EXPECT_EQ(kernel(512, 4096), Kernel::tiled);
    EXPECT_EQ(kernel(1, 4096, {.batch_invariant = true}), Kernel::tiled);
  }
}

TEST(Gpus, QuantizedPairsAreNativeOnBlackwellAlone) {
  const auto mma = [](const Hardware& gpu, Kind a, Kind b, int k = 4096) {
    const Route route = route_on(gpu, product(a, b, 512, 4096, k));
    return route.kernel == Kernel::native ? std::optional(route.native.mma) : std::nullopt;
  };
  for (const Hardware& gpu : {kB200, kRtx5090, kDgxSpark}) {
    EXPECT_EQ(mma(gpu, Kind::nvfp4, Kind::nvfp4, 2880), Mma::nvfp4);
    EXPECT_EQ(mma(gpu, Kind::mxfp4, Kind::mxfp4, 2880), Mma::mxfp4);
    EXPECT_EQ(mma(gpu, Kind::mxfp8, Kind::mxfp8, 2880), Mma::mixed);
    EXPECT_EQ(mma(gpu, Kind::mxfp8, Kind::mxfp6_e2m3), Mma::mixed);
    EXPECT_EQ(mma(gpu, Kind::fp8, Kind::fp8), Mma::mixed);
    EXPECT_EQ(mma(gpu, Kind::mxfp8, Kind::mxfp4, 2880), std::nullopt);
    EXPECT_EQ(mma(gpu, Kind::nvfp4, Kind::nvfp4, 48), std::nullopt);
    EXPECT_EQ(mma(gpu, Kind::nvfp4, Kind::mxfp4), std::nullopt);
    EXPECT_EQ(route_on(gpu, nvfp4(512, 4096, 4096), {.batch_invariant = true}).kernel, Kernel::tiled);
  }
  EXPECT_EQ(mma(kRtx5090, Kind::fp8_block, Kind::fp8_block), Mma::fp8_blocks);
  EXPECT_EQ(mma(kB200, Kind::fp8_block, Kind::fp8_block), std::nullopt);
  for (const Hardware& gpu : {kA100, kRtx4090}) EXPECT_EQ(mma(gpu, Kind::nvfp4, Kind::nvfp4), std::nullopt);
}

TEST(Gpus, ExpertsAreNativeOnlyIfAllAreAligned) {
  RoutedProduct routed{nvfp4(64, 256, 256), Experts::none()};
  routed.experts.count = 8;
  routed.experts.b.codes = 256 * 128;
  EXPECT_EQ(plan_routed(routed, Backend::sm100, {}).route.kernel, Kernel::native);
  routed.experts.b.codes += 8;
  EXPECT_EQ(plan_routed(routed, Backend::sm100, {}).route.kernel, Kernel::tiled);
}

TEST(Gpus, FewTokensGetSmallTilesAndACutK) {
  for (const auto& [gpu, tokens, parts] : {std::tuple{kB200, 16, 4}, {kRtx5090, 32, 5}, {kDgxSpark, 32, 1}}) {
    const blackwell::Plan few = plan_on(gpu, nvfp4(1, 4096, 7168));
    EXPECT_EQ(few.tilings[0].tokens, tokens);
    EXPECT_EQ(few.parts, parts);
    EXPECT_EQ(few.schedule.block_count, 32 * parts);
    const blackwell::Plan many = plan_on(gpu, nvfp4(4096, 4096, 7168));
    EXPECT_EQ(many.tilings[0].tokens, 128);
    EXPECT_EQ(many.parts, 1);
  }
}

/// Visits the tiles as the kernels do: each part of each exactly once, from a ring that fits.
void expect_sound(std::span<const Product> products, Native native, const Hardware& gpu, const GemmOptions& options) {
  const blackwell::Plan plan = blackwell::make_plan(products, native, gpu, options);
  ASSERT_LE(blackwell::limits_of(native.backend).shared_bytes, native.backend == Backend::sm120 ? 101'376 : 232'448);
  ASSERT_LE(plan.slots * plan.slot.bytes, blackwell::limits_of(native.backend).staging_at());
  ASSERT_GE(plan.slots, blackwell::kScaleWarps);
  ASSERT_EQ(plan.slot.bytes % (8 * blackwell::row_bytes_of(native.mma)), 0);
  ASSERT_LE(plan.schedule.block_count, gpu.multiprocessors);
  std::vector<std::vector<int>> visits;
  std::int64_t workspace = 0;
  for (std::size_t g = 0; g < products.size(); ++g) {
    const blackwell::Tiling& tiling = plan.tilings[g];
    ASSERT_EQ(tiling.tokens % (native.backend == Backend::sm120 ? 32 : 16), 0);
    ASSERT_LE(blackwell::Slot::of(native.mma, tiling.tokens).bytes, plan.slot.bytes);
    ASSERT_GE(tiling.stages, plan.parts);
    visits.emplace_back(ceil_div(products[g].a.rows, tiling.tokens) * ceil_div(products[g].b.rows, 128) * plan.parts);
    workspace += blackwell::part_bytes(products[g], plan.parts);
  }
  for (int block = 0; block < plan.schedule.block_count; ++block) {
    TileWalk walk(plan.schedule, block);
    do {
      ++visits.at(walk.group()).at(walk.tile());
    } while (walk.advance());
  }
  for (const std::vector<int>& group : visits) ASSERT_EQ(group, std::vector(group.size(), 1));
  ASSERT_LE(workspace, plan_passes({products.begin(), products.end()}, native.backend, gpu, options).workspace_bytes);
  ASSERT_LE(workspace, kPaddingAllowance);
}

TEST(Gpus, EveryNativePlanCoversItsProducts) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  const auto up_to = [&](int most) {
    return static_cast<int>(std::pow(most + 1, std::uniform_real_distribution()(random)));
  };
  for (int i = 0; i < 1800; ++i) {
    const Hardware gpu = std::array{kB200, kRtx5090, kDgxSpark}[i % 3];
    const Kind kind = std::array{Kind::nvfp4, Kind::mxfp4, Kind::mxfp8}[i / 3 % 3];
    std::vector<Product> products(up_to(kMaxGroups));
    for (Product& one : products) one = product(kind, kind, up_to(2000), up_to(9000), 32 * up_to(i % 2 * 9000 + 9));
    const GemmOptions options{.tile = {0, i % 5 == 0 ? up_to(256) : 0}};
    ASSERT_NO_FATAL_FAILURE(expect_sound(products, route_on(gpu, products[0]).native, gpu, options)) << i;
  }
}

class Guarded : public testing::Test {
 protected:
  Backend call(bool capturing, const std::function<std::string()>& compare) {
    const auto counted = [&] {
      ++comparisons;
      return compare();
    };
    return guard.vet(Backend::sm120,
                     {[&] { return capturing; }, counted, [&](const std::string& text) { warnings.push_back(text); }});
  }

  static std::string agrees() { return ""; }
  static std::string differs() { return "wrong results for nvfp4 by nvfp4"; }

  Guard guard;
  int comparisons = 0;
  std::vector<std::string> warnings;
};

TEST_F(Guarded, ABackEndThatAgreesIsComparedOnce) {
  EXPECT_EQ(call(false, agrees), Backend::sm120);
  EXPECT_EQ(call(true, differs), Backend::sm120);
  EXPECT_EQ(comparisons, 1);
  EXPECT_TRUE(guard.has_passed() && warnings.empty() && guard.doubt().empty());
}

TEST_F(Guarded, AMismatchWarnsOnceAndLasts) {
  EXPECT_EQ(call(false, differs), Backend::sm80);
  EXPECT_EQ(call(false, agrees), Backend::sm80);
  EXPECT_EQ(guard.doubt(), differs());
  ASSERT_EQ(warnings.size(), 1U);
  EXPECT_NE(warnings[0].find(differs()), std::string::npos);
}

TEST_F(Guarded, AnErrorCountsAsAMismatch) {
  EXPECT_EQ(call(false, []() -> std::string { throw std::runtime_error("no tensor map"); }), Backend::sm80);
  EXPECT_EQ(guard.doubt(), "no tensor map");
}

TEST_F(Guarded, ACaptureFallsBackButLeavesTheCheckForLater) {
  EXPECT_EQ(call(true, agrees), Backend::sm80);
  EXPECT_EQ(call(true, agrees), Backend::sm80);
  EXPECT_EQ(comparisons, 0);
  EXPECT_EQ(warnings.size(), 1U);
  EXPECT_EQ(call(false, agrees), Backend::sm120);
}

}  // namespace
}  // namespace blockscale::plan
