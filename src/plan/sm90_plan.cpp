#include "plan/sm90_plan.hpp"

#include <algorithm>
#include <limits>
#include <sstream>
#include <vector>

namespace blockscale::plan::sm90 {
namespace {

std::int64_t tile_cycles(const SchemeTraits& traits, const Tiling& tiling, int cluster) {
  return std::int64_t{ceil_div(tiling.stages, cluster)} * stage_cycles(traits, tiling.tokens) +
         ending_cycles(tiling.tokens, cluster);
}

constexpr int kMemoryBytesPerCycle = 1700;  ///< For the whole GPU.

std::int64_t reading_cycles(const SchemeTraits& traits, std::span<const Problem> problems, bool exchanged) {
  std::int64_t bytes = 0;
  for (const Problem& problem : problems)
    bytes += std::int64_t{exchanged ? problem.m : problem.n} * problem.stages * traits.row_bytes;
  return bytes / kMemoryBytesPerCycle;
}

/// Cuts the tokens into equal strips of at most `widest`.
Tiling cut(const SchemeTraits& traits, const Problem& problem, int widest) {
  const int tokens = even_width(traits, problem.m, widest_within(traits, widest));
  return {tokens, ceil_div(problem.m, tokens), ceil_div(problem.n, kTileRows), problem.stages, 0, {}, false};
}

/// Takes one way of cutting every group into the plan, if it is quicker. The model leaves out the memory traffic that
/// smaller tiles add, so it must win clearly.
void consider(const SchemeTraits& traits, std::span<const Tiling> tilings, int cluster, std::int64_t reading,
              const Hardware& hardware, Plan& plan) {
  const int clusters = cluster == 1 ? hardware.multiprocessors : hardware.clusters[cluster];
  std::array<Workload, kMaxGroups> storage{};
  const std::span workloads(storage.data(), tilings.size());
  std::int64_t tiles = 0;
  for (std::size_t g = 0; g < tilings.size(); ++g) {
    if (tilings[g].stages < cluster) return;
    workloads[g] = {tilings[g].strips * tilings[g].bands, tile_cycles(traits, tilings[g], cluster)};
    tiles += workloads[g].tiles;
  }
  // If all tiles run at once, their endings come after the weights have been read, however long that takes.
  for (std::size_t g = 0; g < tilings.size() && tiles <= clusters; ++g) {
    workloads[g].cost = std::max(workloads[g].cost, reading + ending_cycles(tilings[g].tokens, cluster));
  }
  if (cluster > 1) {
    if (tiles > std::min(clusters, Schedule::kMaxBlocks)) return;
    const std::int64_t dearest = std::ranges::max(workloads, {}, &Workload::cost).cost;
    for (Workload& workload : workloads) workload.cost = dearest;  // so that no cluster is given two tiles
  }
  const std::int64_t to_beat = plan.cycles - plan.cycles / 32;
  if (least_cost(workloads, clusters) >= to_beat) return;
  Schedule schedule{};
  const std::int64_t cycles = balance(workloads, clusters, schedule, to_beat);
  if (cycles >= to_beat) return;
  plan.schedule = schedule;
  std::ranges::copy(tilings, plan.tilings.begin());
  plan.cluster = cluster;
  plan.cycles = cycles;
}

void open_blocks(const SchemeTraits& traits, std::span<const Problem> problems, bool exchanged, Plan& plan) {
  for (const Schedule::Team& team : std::span(plan.schedule.teams).first(plan.schedule.team_count)) {
    int tokens = 0;
    for (int r = team.first_run; r < team.end_run; ++r) {
      tokens = std::max(tokens, plan.tilings[plan.schedule.runs[r].group].tokens);
    }
    const SharedLayout layout = lay_out(traits, tokens);
    for (int block = team.first_block; block < team.first_block + team.blocks; ++block) {
      TileWalk walk(plan.schedule, block);
      const int group = walk.group();
      const Place place =
          place_of(group, plan.tilings[group], walk.tile(), {problems[group].m, problems[group].n}, exchanged);
      const auto last = [](Rows rows) { return static_cast<std::uint8_t>(rows.count - 1); };
      plan.openings[block] = {place.a_rows.first,
                              place.b_rows.first,
                              last(place.a_rows),
                              last(place.b_rows),
                              static_cast<std::uint8_t>(group),
                              place.shares_b,
                              !walk.advance(),
                              layout};
    }
  }
}

/// The options that give the real problems the tiles of the expected ones.
GemmOptions as_expected(std::span<const Problem> problems, Scheme scheme, const Hardware& hardware,
                        GemmOptions options) {
  constexpr int kLeastBound = 64;  // a guess that is far too small should not be ruinous
  std::vector<Problem> expected(problems.begin(), problems.end());
  for (Problem& problem : expected)
    (is_fp8_pair(scheme) ? problem.n : problem.m) =
        static_cast<int>(std::min<std::int64_t>(options.expected_m, 1 << 16));
  options.expected_m = 0;
  options.tile.tokens = std::max(make_plan(expected, scheme, hardware, options).tilings[0].tokens, kLeastBound);
  return options;
}

}  // namespace

SharedLayout lay_out(const SchemeTraits& traits, int tokens, int reserved) {
  // Deeper queues of weights only delay the loads that are needed first.
  const int most = traits.one_ring && tokens <= 64 ? kMaxSlots : 4;
  SharedLayout layout{static_cast<std::uint8_t>(tokens / kOctet), 2, 1};
  const auto grow = [&](std::uint8_t& slots) {
    ++slots;
    if (slots > most || layout.bytes(traits) > kSharedBytes - reserved) --slots;
  };
  // A slot of weights is free again as soon as it is in registers, a stage sooner than a slot of tokens.
  for (int i = 0; i < most; ++i) {
    grow(layout.weight_slots);
    grow(layout.token_slots);
  }
  if (traits.one_ring) layout.weight_slots = layout.token_slots = std::min(layout.weight_slots, layout.token_slots);
  return layout;
}

Plan make_plan(std::span<const Problem> problems, Scheme scheme, const Hardware& hardware, const GemmOptions& options) {
  if (options.expected_m != 0 && options.tile.tokens == 0) {
    return make_plan(problems, scheme, hardware, as_expected(problems, scheme, hardware, options));
  }
  const SchemeTraits traits = traits_of(scheme);
  const bool exchanged = is_fp8_pair(scheme);
  const std::int64_t reading = reading_cycles(traits, problems, exchanged);
  Plan plan{};
  plan.cycles = std::numeric_limits<std::int64_t>::max();
  std::array<Tiling, kMaxGroups> storage{};
  const std::span tilings(storage.data(), problems.size());
  for (const int size : std::span(kTileSizes).first(options.tile.tokens != 0 ? 1 : kTileSizes.size())) {
    const int widest = options.tile.tokens != 0 ? options.tile.tokens : size;
    std::int64_t total = 0;
    for (std::size_t g = 0; g < problems.size(); ++g) {
      tilings[g] = cut(traits, problems[g], widest);
      total += tile_cycles(traits, tilings[g], 1) * tilings[g].strips * tilings[g].bands;
    }
    if (total / hardware.multiprocessors >= plan.cycles) break;  // smaller tiles are more work still
    for (int cluster = 1; cluster <= (options.batch_invariant ? 1 : kMaxCluster); ++cluster) {
      consider(traits, tilings, cluster, reading, hardware, plan);
    }
  }
  for (Tiling& tiling : std::span(plan.tilings).first(problems.size())) {
    tiling.extra_stages = tiling.stages % plan.cluster;
    tiling.stages /= plan.cluster;
    // A stage of tokens is several times the bytes of one of weights, so tiles that run together have few strips.
    constexpr int kFewStrips = 4;
    tiling.bands_first = exchanged || tiling.strips > kFewStrips;
    tiling.order =
        tiling.bands_first ? TileOrder::of(tiling.bands, tiling.strips) : TileOrder::of(tiling.strips, tiling.bands);
  }
  open_blocks(traits, problems, exchanged, plan);
  return plan;
}

const Plan& cached_plan(std::span<const Problem> problems, Scheme scheme, const Hardware& hardware,
                        const GemmOptions& options) {
  struct Entry {
    std::vector<Problem> problems;
    Scheme scheme{};
    Hardware hardware;
    GemmOptions options;
    Plan plan{};
  };
  thread_local std::vector<Entry> entries(32);
  thread_local std::size_t oldest = 0;
  for (const Entry& entry : entries) {
    if (std::ranges::equal(entry.problems, problems) && entry.scheme == scheme && entry.hardware == hardware &&
        entry.options == options) {
      return entry.plan;
    }
  }
  Entry& entry = entries[oldest++ % entries.size()];
  entry = {
      {problems.begin(), problems.end()}, scheme, hardware, options, make_plan(problems, scheme, hardware, options)};
  return entry.plan;
}

bool suits_ordered(std::span<const Product> products, Scheme expanded, Scheme ordered, const Hardware& hardware) {
  constexpr int kNarrowest = 64;  // then K is cut instead
  double tokens_a_block = 0;
  for (const Product& product : products)
    tokens_a_block += 1.0 * product.a.rows * ceil_div(product.b.rows, kTileRows) / hardware.multiprocessors;
  const auto widest = static_cast<int>(std::clamp<double>(tokens_a_block, kNarrowest, kMaxTokens));
  double saved = 3300;  // the cycles by which even the least expansion delays a product
  for (const auto& [a, b, epilogue] : products) {
    const auto cycles = [&](Scheme scheme) {
      const SchemeTraits traits = traits_of(scheme);
      const int tokens = even_width(traits, a.rows, widest_within(traits, round_up(widest, 32)));
      return 1.0 * stage_cycles(traits, tokens) * ceil_div(a.rows, tokens) * ceil_div(b.rows, kTileRows) *
             stage_count(a.cols) / hardware.multiprocessors;
    };
    saved += 2.0 * a.rows * a.cols / kMemoryBytesPerCycle + cycles(expanded) - cycles(ordered);
  }
  return saved > 0;
}

std::string describe(const Plan& plan, Scheme scheme, std::span<const Product> products) {
  const bool exchanged = is_fp8_pair(scheme);
  std::ostringstream text;
  text << "  a launch of " << plan.schedule.block_count * plan.cluster << " blocks, about " << plan.cycles << " cycles";
  if (plan.cluster > 1) text << ", with K cut in " << plan.cluster;

  text << '\n';
  for (std::size_t g = 0; g < products.size(); ++g) {
    const Tiling& tiling = plan.tilings[g];
    text << "  M=" << products[g].a.rows << " N=" << products[g].b.rows << " K=" << products[g].a.cols << ": "
         << tiling.strips * tiling.bands << " tiles of " << (exchanged ? tiling.tokens : kTileRows)
         << " weight rows by " << (exchanged ? kTileRows : tiling.tokens) << " tokens\n";
  }
  return text.str();
}

}  // namespace blockscale::plan::sm90
