#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "plan/passes.hpp"
#include "plan/sm80_plan.hpp"
#include "plan/sm90_routed.hpp"
#include "products.hpp"

namespace blockscale::plan {
namespace {

using sm90::Problem;

constexpr int kH100 = 132;

/// Some multiprocessors are left over when clusters are larger than two.
Hardware gpu(int multiprocessors = kH100) {
  Hardware hardware{0, 90, multiprocessors};
  for (int size = 2; size <= kMaxCluster; ++size)
    hardware.clusters[size] = multiprocessors * (size == 2 ? 11 : 10) / 11 / size;
  return hardware;
}

sm90::Launch plan_one(Problem problem, Scheme scheme = Scheme::nvfp4_f16, const GemmOptions& options = {}) {
  return sm90::make_plan({&problem, 1}, scheme, gpu(), options).launches().front();
}

/// Sizes spread evenly over their logarithm, from a fixed seed.
class Sizes {
 public:
  int up_to(int most) { return static_cast<int>(std::pow(most + 1, std::uniform_real_distribution()(random_))); }

  std::vector<Problem> problems() {
    std::vector<Problem> problems(up_to(kMaxGroups));
    for (Problem& problem : problems) problem = {up_to(3000), up_to(20000), up_to(80)};
    return problems;
  }

 private:
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): a failure must repeat
};

void expect_sound(const sm90::SharedLayout& layout, const sm90::SchemeTraits& traits, int cluster) {
  ASSERT_LE(layout.bytes(traits), sm90::kSharedBytes);
  ASSERT_GE(std::min(layout.token_slots, layout.weight_slots), 2);
  ASSERT_LE(std::max(layout.token_slots, layout.weight_slots), sm90::kMaxSlots);
  ASSERT_TRUE(!traits.one_ring || layout.token_slots == layout.weight_slots);
  const std::size_t parked = (layout.octets + 1) * kOctet * sizeof(float) * sm90::kTileRows;
  ASSERT_TRUE(cluster == 1 || parked <= sm90::kSharedBytes - sm90::kTermBytes - sm90::kBarrierBytes);
}

/// `tile` is a strip and a band.
void expect_opens(const sm90::Opening& opening, int group, std::span<const Problem> problems,
                  const sm90::Tiling& tiling, std::pair<int, int> tile, Scheme scheme) {
  const sm90::Place place = opening.place();
  const Rows tokens = is_fp8_pair(scheme) ? place.b_rows : place.a_rows;
  const Rows weights = is_fp8_pair(scheme) ? place.a_rows : place.b_rows;
  EXPECT_EQ(place.group, group);
  EXPECT_EQ(tokens.first, tile.first * tiling.tokens);
  EXPECT_EQ(tokens.count, std::min(tiling.tokens, problems[group].m - tokens.first));
  EXPECT_EQ(weights.first, tile.second * sm90::kTileRows);
  EXPECT_EQ(weights.count, std::min(sm90::kTileRows, problems[group].n - weights.first));
}

using Visits = std::vector<std::vector<int>>;  ///< To each tile of each group.

/// Visits the tiles as the kernel does, each within its block's shared memory.
void visit(const sm90::Launch& launch, std::span<const Problem> problems, Scheme scheme, const Hardware& hardware,
           Visits& visits) {
  const sm90::SchemeTraits traits = sm90::traits_of(scheme);
  for (std::size_t g = 0; g < problems.size(); ++g) {
    const sm90::Tiling& tiling = launch.tilings[g];
    ASSERT_EQ(tiling.strips, ceil_div(problems[g].m, tiling.tokens));
    ASSERT_EQ(tiling.bands, ceil_div(problems[g].n, sm90::kTileRows));
    ASSERT_EQ(tiling.tokens % traits.width_step, 0);
    ASSERT_LE(tiling.tokens, traits.widest);
    ASSERT_GE(tiling.stages, 1);
    ASSERT_EQ(tiling.stages * launch.cluster + tiling.extra_stages, problems[g].stages);
    visits[g].resize(static_cast<std::size_t>(tiling.strips) * tiling.bands);
  }
  ASSERT_LE(launch.schedule.block_count,
            launch.cluster == 1 ? hardware.multiprocessors : hardware.clusters[launch.cluster]);
  for (int block = 0; block < launch.schedule.block_count; ++block) {
    const sm90::SharedLayout& layout = launch.openings[block].layout;
    ASSERT_NO_FATAL_FAILURE(expect_sound(layout, traits, launch.cluster));
    const int buffer = launch.buffers_results ? sm90::buffer_bytes(layout.octets * kOctet) : 0;
    ASSERT_LE(layout.bytes(traits) + buffer, sm90::kSharedBytes);
    TileWalk walk(launch.schedule, block);
    int tiles = 0;
    do {
      const sm90::Tiling& tiling = launch.tilings[walk.group()];
      auto [strip, band] = tiling.order.place_of(walk.tile());
      if (tiling.bands_first) std::swap(strip, band);
      ASSERT_LT(strip, static_cast<unsigned>(tiling.strips));
      ++visits.at(walk.group()).at(band * tiling.strips + strip);
      ASSERT_LE(tiling.tokens, layout.octets * kOctet);
      ASSERT_TRUE(++tiles == 1 || launch.cluster == 1);
      if (tiles == 1) expect_opens(launch.openings[block], walk.group(), problems, tiling, {strip, band}, scheme);
    } while (walk.advance());
    ASSERT_EQ(launch.openings[block].is_only, tiles == 1);
  }
}

void expect_sound(const sm90::Plan& plan, std::span<const Problem> problems, Scheme scheme, const Hardware& hardware) {
  Visits visits(problems.size());
  for (const sm90::Launch& launch : plan.launches())
    ASSERT_NO_FATAL_FAILURE(visit(launch, problems, scheme, hardware, visits));
  for (const std::vector<int>& group : visits)
    ASSERT_EQ(group, std::vector<int>(std::max<std::size_t>(group.size(), 1), 1));
}

TEST(Plan, CoversEveryTileOnceOnAnyGpu) {
  Sizes sizes;
  std::set<int> clusters;
  int with_two_launches = 0;
  int with_buffers = 0;
  for (int i = 0; i < 3000; ++i) {
    std::vector<Problem> problems = sizes.problems();
    const Hardware hardware = gpu(std::array{kH100, 114, 16, 1, 300, kH100, 78}[i % 7]);
    const auto scheme = static_cast<Scheme>(i / 7 % kSchemes);
    for (Problem& problem : problems) problem.suits_buffer = is_fp8_pair(scheme);
    const GemmOptions options{.tile = i % 3 == 0 ? TileHint{i % 2 * 256, sizes.up_to(300)} : TileHint{},
                              .expected_m = i % 5 == 0 ? sizes.up_to(9000) : 0};
    SCOPED_TRACE(i);
    const sm90::Plan plan = sm90::make_plan(problems, scheme, hardware, options);
    ASSERT_NO_FATAL_FAILURE(expect_sound(plan, problems, scheme, hardware));
    clusters.insert(plan.launches().front().cluster);
    with_two_launches += plan.count == 2 ? 1 : 0;
    with_buffers += plan.launches().front().buffers_results ? 1 : 0;
  }
  EXPECT_GT(with_two_launches, 5);
  EXPECT_GT(with_buffers, 5);
  EXPECT_EQ(std::ssize(clusters), kMaxCluster);
}

TEST(Plan, DivisorsAreExact) {
  Sizes sizes;
  for (int i = 0; i < 20000; ++i) {
    const std::uint32_t divisor = sizes.up_to(1 << 30);
    const std::uint32_t last_multiple = 0x7FFFFFFF / divisor * divisor;
    for (const std::uint32_t number : {0U, divisor - 1, divisor, last_multiple - 1, last_multiple, 0x7FFFFFFFU}) {
      ASSERT_EQ(Divisor::of(divisor).divide(number), number / divisor) << number << " / " << divisor;
    }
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
  const sm90::Launch small = plan_one({384, 3072, 32});
  EXPECT_GT(small.schedule.block_count * small.cluster, 90);
  EXPECT_GE(plan_one({8192, 8192, 64}).tilings[0].tokens, 192);
}

TEST(Plan, KIsCutForFewLongTilesButNeverForInvariantRows) {
  EXPECT_GT(plan_one({64, 576, 128}).cluster, 1);
  EXPECT_EQ(plan_one({64, 576, 128}, Scheme::nvfp4_f16, {.batch_invariant = true}).cluster, 1);
}

TEST(Plan, ClustersTakeALastRoundThatWouldBeMostlyIdle) {
  const auto launches = [](int bands, int stages, const GemmOptions& options = {}) {
    const Problem problem{32, bands * sm90::kTileRows, stages};
    return sm90::make_plan({&problem, 1}, Scheme::nvfp4_bf16, gpu(), options).count;
  };
  EXPECT_EQ(launches(kH100 + 10, 60), 2U);
  EXPECT_EQ(launches(kH100 + 10, 4), 1U);
  EXPECT_EQ(launches(kH100 + 100, 60), 1U);
  EXPECT_EQ(launches(kH100 + 10, 60, {.batch_invariant = true}), 1U);
}

TEST(Plan, ConvertersKeepTheirSlotsFromLapToLap) {
  for (int i = 0; i < kSchemes; ++i) {
    const auto scheme = static_cast<Scheme>(i);
    const int tokens = round_up(kNarrowTokens, sm90::traits_of(scheme).width_step);
    EXPECT_TRUE(!can_convert_in_ring(scheme) || sm90::lay_out(scheme, tokens, 0).token_slots % 2 == 0);
  }
}

TEST(Plan, TheExpectedMBoundsTheTile) {
  EXPECT_EQ(plan_one({8192, 8192, 64}, Scheme::nvfp4_f16, {.expected_m = 32}).tilings[0].tokens, 64);
}

TEST(Plan, TheCacheTellsCallsApart) {
  const std::array<Problem, 1> problem{{{512, 4096, 8}}};
  const auto cached = [&](Scheme scheme, int multiprocessors, int tokens) {
    return sm90::cached_plan(problem, scheme, gpu(multiprocessors), {.tile = {0, tokens}}).launches().front();
  };
  EXPECT_EQ(cached(Scheme::nvfp4_f16, kH100, 64).tilings[0].tokens, 64);
  EXPECT_EQ(cached(Scheme::nvfp4_f16, kH100, 8).tilings[0].tokens, 8);
  EXPECT_EQ(cached(Scheme::fp8_plain, kH100, 8).tilings[0].tokens, 64);
  EXPECT_LE(cached(Scheme::fp8_plain, 10, 8).schedule.block_count, 10);
}

TEST(Plan, MoreWarpsShareANarrowTileWhenTilesAreFew) {
  const auto warps = [](int groups, int n, int k) {
    return sm80::block_of(std::vector(groups, product(Kind::bfloat16, Kind::nvfp4, 1, n, k)),
                          {Kernel::narrow, {}, false, false}, gpu())
        .warps_a_tile;
  };
  EXPECT_EQ(warps(1, 4096, 4096), sm80::kNarrowWarps);
  EXPECT_EQ(warps(16, 4096, 7168), 1);
}

TEST(Plan, FewTokensOfSixteenBitsNeedNoExpansion) {
  for (int b = 0; b <= static_cast<int>(Kind::fp8_block); ++b) {
    for (const Kind a : {Kind::bfloat16, Kind::float16}) {
      const Passes passes = plan_passes({product(a, static_cast<Kind>(b), 16, 4096, 2880)}, Backend::sm90, gpu(), {});
      const Route& route = passes.passes.at(0).route;
      const bool is_wide = a == Kind::bfloat16 && (Kind(b) == Kind::mxfp8 || Kind(b) == Kind::fp8);
      EXPECT_EQ(route.kernel, is_wide ? Kernel::wide : Kernel::narrow);
      EXPECT_EQ(route.conversion, is_wide ? Conversion::in_ring : Conversion::none);
      EXPECT_FALSE(route.expands);
      EXPECT_EQ(passes.workspace_bytes, 0U);
    }
  }
}

Passes passes_of(const Product& product, const GemmOptions& options = {}) {
  return plan_passes({product}, Backend::sm90, gpu(), options);
}

TEST(Plan, TokensAreReadInPlaceUnlessTilesAreLongAndNarrow) {
  const auto ordered = [](Kind a, int m, int n, int k, const GemmOptions& options = {}) {
    return is_ordered(passes_of(product(a, Kind::nvfp4, m, n, k), options).passes.at(0).route.scheme);
  };
  EXPECT_TRUE(ordered(Kind::bfloat16, 3000, 5120, 2880));
  EXPECT_TRUE(ordered(Kind::bfloat16, 100, 2048, 768));
  EXPECT_FALSE(ordered(Kind::bfloat16, 64, 8192, 28672));
  EXPECT_FALSE(ordered(Kind::float16, 3000, 5120, 2880));
  EXPECT_FALSE(ordered(Kind::bfloat16, 3000, 5120, 2880, {.batch_invariant = true}));
}

TEST(Plan, AWorkspaceForTheLargestMServesTheOthers) {
  for (const Kind a : {Kind::bfloat16, Kind::fp8}) {
    const auto passes = [a](int m) {
      Product prepared = product(a, Kind::mxfp4, m, 8192, 28672);
      prepared.b.tiled = true;
      if (a == Kind::fp8) prepared.a.code_stride += 8;  // or no M would need an expansion
      return passes_of(prepared);
    };
    const Passes largest = passes(512);
    EXPECT_EQ(largest.workspace_bytes, 0U);
    std::size_t most = 0;
    for (int m = 1; m < 512; ++m) most = std::max(most, passes(m).workspace_bytes);
    EXPECT_GT(most, 0U);
    EXPECT_LE(most, largest.spared_bytes);
  }
}

TEST(Plan, LargeFp8PairsLeaveTheNarrowKernelAfterOneOctet) {
  const auto kernel = [](int m, int n) {
    return passes_of(product(Kind::fp8, Kind::fp8, m, n, 7168)).passes.at(0).route.kernel;
  };
  EXPECT_EQ(kernel(8, 4096), Kernel::narrow);
  EXPECT_EQ(kernel(9, 4096), Kernel::wide);
  EXPECT_EQ(kernel(16, 576), Kernel::narrow);
  EXPECT_EQ(kernel(1, 20000), Kernel::wide);
}

TEST(Plan, AlignedFp8TokensAreWidenedForFourBitWeights) {
  const auto widens = [](const Product& product) {
    const Route route = passes_of(product).passes.at(0).route;
    return route.conversion == Conversion::widened && route.kernel == Kernel::narrow && !route.expands;
  };
  for (const Kind b : {Kind::nvfp4, Kind::mxfp4}) {
    EXPECT_TRUE(widens(product(Kind::fp8, b, 8, 20000, 7168)));
    EXPECT_TRUE(widens(product(Kind::fp8, b, 16, 5120, 2880)));
    EXPECT_FALSE(widens(product(Kind::fp8, b, 16, 20000, 7168)));
    EXPECT_FALSE(widens(product(Kind::fp8, b, 17, 5120, 2880)));
    Product unaligned = product(Kind::fp8, b, 8, 5120, 2880);
    unaligned.a.code_stride += 8;
    EXPECT_FALSE(widens(unaligned));
  }
  EXPECT_FALSE(widens(product(Kind::fp8, Kind::mxfp6_e2m3, 8, 5120, 2880)));
}

TEST(Plan, Fp8TokensAreExpandedUnlessAllExpertsAreAligned) {
  alignas(16) const std::array<std::uint8_t, 4096> tokens{};
  for (const int step : {1024, 1032}) {
    RoutedProduct routed{product(Kind::fp8, Kind::mxfp4, 4, 200, 256), Experts::none()};
    routed.experts.count = 3;
    routed.experts.masked = true;
    routed.experts.a.codes = step;
    routed.product.a.codes = tokens.data();
    const Route route = plan_routed(routed, Backend::sm90, {}).route;
    EXPECT_EQ(route.expands, step % 16 != 0);
    EXPECT_EQ(route.conversion, route.expands ? Conversion::none : Conversion::widened);
  }
}

TEST(Plan, TheWideKernelConvertsTwoOctetsOrThoseForWeightsOfAByte) {
  const auto in_ring = [](Kind a, Kind b, int m, int n = 2048) {
    return passes_of(product(a, b, m, n, 7168)).passes.at(0).route.conversion == Conversion::in_ring;
  };
  EXPECT_TRUE(in_ring(Kind::mxfp8, Kind::mxfp8, 1));
  EXPECT_TRUE(in_ring(Kind::nvfp4, Kind::nvfp4, 9));
  EXPECT_TRUE(in_ring(Kind::bfloat16, Kind::mxfp8, 9));
  EXPECT_FALSE(in_ring(Kind::mxfp8, Kind::mxfp6_e2m3, 8));
  EXPECT_FALSE(in_ring(Kind::mxfp8, Kind::mxfp8, 17));
  EXPECT_FALSE(in_ring(Kind::bfloat16, Kind::mxfp8, 9, 256));
  EXPECT_FALSE(in_ring(Kind::bfloat16, Kind::mxfp4, 9));
  EXPECT_FALSE(in_ring(Kind::float16, Kind::mxfp8, 9));
}

TEST(Plan, QuantizingTakesTheKernelThatQuantizedTokensWould) {
  for (int i = 0; i < 4 * kNarrowTokens; ++i) {
    const Kind b = std::array{Kind::nvfp4, Kind::mxfp6_e2m3, Kind::mxfp8, Kind::fp8}[i % 4];
    const auto with = [&](Kind a) { return product(a, b, 1 + i / 4, 4096, 7168); };
    const std::optional<Passes> fused = plan_quantizing_pass({with(Kind::bfloat16)}, {}, Format::mxfp8, Rule::ceil, {});
    EXPECT_TRUE(fused && fused->passes.at(0).route.kernel == passes_of(with(Kind::mxfp8)).passes.at(0).route.kernel)
        << i;
  }
}

TEST(Plan, ExpertsHaveATailIfTheirBlocksTakeSeveralRounds) {
  const auto block = [](int experts, int k) {
    RoutedProduct routed{product(Kind::bfloat16, Kind::nvfp4, 2 * experts, 203, k), Experts::none()};
    routed.experts.count = experts;
    return sm80::block_of(routed, Kernel::narrow, 2, gpu(kH100));
  };
  EXPECT_EQ(block(8, 1568).tail.added(), 0U);
  EXPECT_EQ(block(500, 256).tail.added(), 0U);
  for (const int k : {800, 1568}) {
    const sm80::Block found = block(500, k);
    EXPECT_GT(found.tail.added(), 0U);
    EXPECT_LE(found.warps_a_tile << found.tail.shift, found.warps);
  }
}

TEST(Plan, TokensAreRoundedInTheLoopWhereThatCostsLittle) {
  const auto in_loop = [](Kind a, Kind b, int n, std::size_t batches, const Input& input = {}) {
    const std::vector products(batches, product(a, b, 8, n, 4096));
    const std::optional<Passes> passes = plan_quantizing_pass(products, input, Format::mxfp8, Rule::ceil, {});
    EXPECT_TRUE(passes && passes->workspace_bytes == 0);
    return passes && passes->passes.at(0).route.conversion == Conversion::rounded;
  };
  EXPECT_TRUE(in_loop(Kind::bfloat16, Kind::mxfp4, 4096, 1));
  EXPECT_FALSE(in_loop(Kind::bfloat16, Kind::mxfp4, 32768, 1));
  EXPECT_FALSE(in_loop(Kind::bfloat16, Kind::mxfp4, 4096, 8));
  EXPECT_FALSE(in_loop(Kind::float16, Kind::mxfp4, 4096, 1));
  EXPECT_FALSE(in_loop(Kind::bfloat16, Kind::mxfp4, 4096, 1, Input::of({.span = 64, .span_stride = 128})));
}

TEST(Plan, MoreBlocksShareLongerTokens) {
  const auto cluster = [](int m, int n, int k) {
    const Route held{.kernel = Kernel::narrow,
                     .scheme = Scheme::mxfp4_bf16,
                     .expands = false,
                     .splits = false,
                     .conversion = Conversion::held};
    const sm80::Block block = sm80::block_of(std::vector{product(Kind::mxfp8, Kind::mxfp4, m, n, k)}, held, gpu());
    EXPECT_LE(sm80::shared_bytes(held, block), 64 * 1024);
    return block.cluster;
  };
  EXPECT_EQ(cluster(3, 70, 1184), 1);
  EXPECT_EQ(cluster(7, 200, 3104), 2);
  EXPECT_EQ(cluster(8, 290, 8352), 8);
  EXPECT_EQ(cluster(5, 40, 1 << 20), 8);
}

void expect_workspace_within_limit(const std::vector<Product>& products, std::size_t passes_expected) {
  std::int64_t limit = kPaddingAllowance;
  std::int64_t rows = 0;
  for (const Product& each : products) {
    limit += std::int64_t{2} * each.a.rows * each.a.cols;
    rows += each.a.rows;
  }
  const Passes passes = plan_passes(products, Backend::sm90, gpu(), {});
  EXPECT_LE(static_cast<std::int64_t>(passes.workspace_bytes), limit);
  EXPECT_EQ(passes.passes.size(), passes_expected);
  for (const Product& each : passes.products) rows -= each.a.rows;
  EXPECT_EQ(rows, 0);
}

TEST(Plan, TheWorkspaceIsAtMostTheActivationsPlus32MB) {
  const auto nvfp4 = [](int m, int k) { return product(Kind::nvfp4, Kind::nvfp4, m, 1, k); };
  expect_workspace_within_limit({nvfp4(8192, 7168), nvfp4(1, 80)}, 1);
  expect_workspace_within_limit(std::vector(512, nvfp4(3, 7168)), 2);
  expect_workspace_within_limit({nvfp4(1'000'000, 16)}, 5);
  expect_workspace_within_limit({product(Kind::float16, Kind::mxfp4, 8192, 1, 7168)}, 2);
  expect_workspace_within_limit({product(Kind::float16, Kind::mxfp4, 128, 1, 1 << 18)}, 2);
}

TEST(Plan, ChoosesABackEndThatRuns) {
  const Hardware h100{0, 90, kH100};
  EXPECT_EQ(choose_backend(Backend::automatic, {}), Backend::cpu);
  EXPECT_EQ(choose_backend(Backend::automatic, h100), Backend::sm90);
  EXPECT_THROW(choose_backend(Backend::cpu, h100), InvalidArgument);
  EXPECT_THROW(choose_backend(Backend::sm90, {}), InvalidArgument);
  EXPECT_THROW(choose_backend(Backend::automatic, {0, 75, 40}), InvalidArgument);
  EXPECT_EQ(choose_backend(Backend::sm80, h100), Backend::sm80);
  EXPECT_THROW(choose_backend(Backend::automatic, {0, 86, 84, {}, false}), InvalidArgument);
}

/// Each piece has rows, fits a slot, and together they reach the expert's end.
void expect_sound(Rows rows, const sm90::Cut& cut, Scheme scheme) {
  const sm90::SchemeTraits traits = sm90::traits_of(scheme);
  const sm90::Pieces pieces = sm90::pieces_of(rows, cut, scheme, traits.width_step);
  const unsigned copied = rows.first + rows.count - sm90::first_copied_row(scheme, rows.first);
  ASSERT_LT((pieces.count - 1) * pieces.rows, copied);
  ASSERT_GE(pieces.count * pieces.rows, copied);
  const unsigned width = is_fp8_pair(scheme) ? cut.b.rows : pieces.rows;
  ASSERT_EQ(width % traits.width_step, 0U);
  ASSERT_LE(static_cast<int>(width), traits.widest);
}

TEST(Plan, TilesThatRunTogetherShareTheirTokens) {
  const std::vector<Problem> problems(8, {2400, 4096, 56});
  const sm90::Launch plan = sm90::make_plan(problems, Scheme::nvfp4_f16, gpu(kH100), {}).launches().front();
  std::set<std::pair<int, int>> strips;
  for (const sm90::Opening& opening : std::span(plan.openings).first(plan.schedule.block_count))
    strips.emplace(opening.group, opening.a_first);
  EXPECT_LE(std::ssize(strips), plan.schedule.block_count / 5);
}

TEST(Plan, ADealGivesEachTileToOneBlock) {
  for (const unsigned blocks : {1U, 7U, 132U}) {
    for (unsigned tiles = 0; tiles < 9 * blocks; ++tiles) {
      const sm90::Deal deal{tiles / blocks, tiles % blocks};
      std::vector<int> visits(tiles);
      for (unsigned block = 0; block < blocks; ++block) {
        for (unsigned round = 0; round < deal.rounds_of(block); ++round) {
          ++visits.at(deal.tile(round, block, blocks));
        }
      }
      ASSERT_EQ(visits, std::vector(tiles, 1));
      ASSERT_EQ(deal.rounds_of(0) == 0, tiles == 0);  // the block that starts first is never idle
    }
  }
}

TEST(Plan, EveryCutOfAnExpertCoversItsRows) {
  Sizes sizes;
  for (int i = 0; i < 2400; ++i) {
    const auto scheme = static_cast<Scheme>(i % kSchemes);
    const RoutedProduct routed{product(Kind::bfloat16, Kind::nvfp4, 1, sizes.up_to(20000), 128), Experts::none()};
    const sm90::Cuts cuts =
        sm90::cuts_of({routed, {Kernel::wide, scheme, false, false}, 1, i % 5 == 0 ? sizes.up_to(300) : 0, 0}, 132);
    for (unsigned cut = 0; cut < sm90::kCutSizes.size(); ++cut) {
      ASSERT_NO_FATAL_FAILURE(expect_sound({sizes.up_to(100), sizes.up_to(5000)}, cuts.at(cut, scheme), scheme)) << i;
    }
    for (const sm90::SharedLayout& layout : cuts.layouts) {
      ASSERT_LE(layout.bytes(sm90::traits_of(scheme)) + sm90::kExpertTableBytes, sm90::kSharedBytes);
      ASSERT_GE(std::min(layout.token_slots, layout.weight_slots), 2);
    }
  }
}

}  // namespace
}  // namespace blockscale::plan
