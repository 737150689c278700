#include "plan/sm90_plan.hpp"

#include <algorithm>
#include <limits>
#include <sstream>
#include <vector>

#include "plan/tma.hpp"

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

/// Of those rounds of a lone group in which every block has a tile. Their weights may take the longer.
std::int64_t whole_rounds_cycles(const Workload& group, int blocks, std::int64_t reading) {
  const int rounds = group.tiles / blocks;
  return std::max(rounds * group.cost, reading / group.tiles * rounds * blocks);
}

/// Cuts the tokens into equal strips of at most `widest`.
Tiling cut(const SchemeTraits& traits, const Problem& problem, int widest) {
  const int tokens = even_width(traits, problem.m, widest_within(traits, widest));
  return {tokens, ceil_div(problem.m, tokens), ceil_div(problem.n, kTileRows), problem.stages, 0, {}, false};
}

/// The model leaves out the memory traffic that smaller tiles add, so another way must win clearly.
std::int64_t cycles_to_beat(const Plan& plan) { return plan.cycles - plan.cycles / 32; }

/// Takes one way of cutting every group into the plan, if it is quicker.
void consider(const SchemeTraits& traits, std::span<const Tiling> tilings, int cluster, std::int64_t reading,
              const Hardware& hardware, Plan& plan) {
  const int clusters = most_clusters(hardware, cluster);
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
    if (tiles > clusters) return;
    const std::int64_t dearest = std::ranges::max(workloads, {}, &Workload::cost).cost;
    for (Workload& workload : workloads) workload.cost = dearest;  // so that no cluster is given two tiles
  }
  const std::int64_t to_beat = cycles_to_beat(plan);
  if (least_cost(workloads, clusters) >= to_beat) return;
  Schedule schedule{};
  std::int64_t cycles = balance(workloads, clusters, schedule, to_beat);
  if (const Workload& lone = workloads[0]; workloads.size() == 1 && tiles > clusters)
    cycles = std::max(cycles, whole_rounds_cycles(lone, clusters, reading) + (tiles % clusters != 0 ? lone.cost : 0));
  if (cycles >= to_beat) return;
  plan.storage[0].schedule = schedule;
  std::ranges::copy(tilings, plan.storage[0].tilings.begin());
  plan.storage[0].cluster = cluster;
  plan.count = 1;
  plan.cycles = cycles;
}

/// The same for a lone group's whole rounds, followed by clusters for the rest of its tiles.
void consider_two_launches(const SchemeTraits& traits, const Tiling& tiling, std::int64_t reading,
                           const Hardware& hardware, Plan& plan) {
  constexpr int kStartCycles = 4000;  // in which the second launch's blocks have nothing to multiply
  const int blocks = most_clusters(hardware, 1);
  const Workload all{tiling.strips * tiling.bands, tile_cycles(traits, tiling, 1)};
  const int rounds = all.tiles / blocks;
  const int rest = all.tiles % blocks;
  if (rounds == 0 || rest == 0) return;
  const std::int64_t before_last = whole_rounds_cycles(all, blocks, reading) + kStartCycles;
  for (int cluster = 2; cluster <= std::min(kMaxCluster, tiling.stages); ++cluster) {
    const std::int64_t last = std::max(tile_cycles(traits, tiling, cluster),
                                       reading / all.tiles * rest + ending_cycles(tiling.tokens, cluster));
    const std::int64_t cycles = before_last + last;
    if (rest > most_clusters(hardware, cluster) || cycles >= cycles_to_beat(plan)) continue;
    plan.storage[0] = {Schedule::of_tiles(0, blocks, rounds), {tiling}, {}, 1, false};
    plan.storage[1] = {Schedule::of_tiles(rounds * blocks, rest, 1), {tiling}, {}, cluster, false};
    plan.count = 2;
    plan.cycles = cycles;
  }
}

/// A buffer hides the store of each tile but a block's last. It may take a slot from the ring, which slows each stage.
bool gains_by_buffer(std::span<const Problem> problems, const Schedule& schedule) {
  constexpr int kMostStages = 48;
  const auto has_several = [&](const Schedule::Team& team) {
    return team.end_run - team.first_run > 1 || schedule.runs[team.first_run].rounds > 1;
  };
  const auto suits = [](const Problem& problem) { return problem.suits_buffer && problem.stages <= kMostStages; };
  return std::ranges::all_of(problems, suits) &&
         std::ranges::any_of(std::span(schedule.teams).first(schedule.team_count), has_several);
}

/// Cuts K among a cluster, puts the tiles in order, and writes out each block's first.
void complete(std::span<const Problem> problems, Scheme scheme, Launch& launch) {
  const bool exchanged = is_fp8_pair(scheme);
  for (Tiling& tiling : std::span(launch.tilings).first(problems.size())) {
    tiling.extra_stages = tiling.stages % launch.cluster;
    tiling.stages /= launch.cluster;
    // A stage of tokens is several times the bytes of one of weights, so tiles that run together have few strips.
    constexpr int kFewStrips = 4;
    tiling.bands_first = exchanged || tiling.strips > kFewStrips;
    tiling.order =
        tiling.bands_first ? TileOrder::of(tiling.bands, tiling.strips) : TileOrder::of(tiling.strips, tiling.bands);
  }
  launch.buffers_results = gains_by_buffer(problems, launch.schedule);
  for (const Schedule::Team& team : std::span(launch.schedule.teams).first(launch.schedule.team_count)) {
    int tokens = 0;
    for (int r = team.first_run; r < team.end_run; ++r) {
      tokens = std::max(tokens, launch.tilings[launch.schedule.runs[r].group].tokens);
    }
    const SharedLayout layout = lay_out(scheme, tokens, launch.buffers_results ? buffer_bytes(tokens) : 0);
    for (int block = team.first_block; block < team.first_block + team.blocks; ++block) {
      TileWalk walk(launch.schedule, block);
      const int group = walk.group();
      const Place place =
          place_of(group, launch.tilings[group], walk.tile(), {problems[group].m, problems[group].n}, exchanged);
      const auto last = [](Rows rows) { return static_cast<std::uint8_t>(rows.count - 1); };
      launch.openings[block] = {place.a_rows.first,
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
  options.tile.tokens =
      std::max(make_plan(expected, scheme, hardware, options).storage[0].tilings[0].tokens, kLeastBound);
  return options;
}

}  // namespace

SharedLayout lay_out(Scheme scheme, int tokens, int reserved) {
  const SchemeTraits traits = traits_of(scheme);
  // Deeper queues of weights only delay the loads that are needed first.
  const int most = traits.one_ring && tokens <= 64 ? 5 : 4;
  const int most_weights = tokens <= kNarrowTokens && traits.row_bytes > kStageK / 2 ? 3 : most;
  SharedLayout layout{static_cast<std::uint8_t>(round_up(tokens, token_box(scheme)) / kOctet), 2, 1};
  const auto grow = [&](std::uint8_t& slots, int bound) {
    ++slots;
    if (slots > bound || layout.bytes(traits) > kSharedBytes - reserved) --slots;
  };
  // A slot of decoded weights is free again as soon as it is in registers, a stage sooner than a slot of tokens.
  for (int i = 0; i < most; ++i) {
    grow(layout.weight_slots, most_weights);
    grow(layout.token_slots, most);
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
    if (problems.size() == 1 && !options.batch_invariant)
      consider_two_launches(traits, tilings[0], reading, hardware, plan);
  }
  for (Launch& launch : std::span(plan.storage).first(plan.count)) complete(problems, scheme, launch);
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
  constexpr std::size_t kKept = 32;
  thread_local std::vector<Entry> entries(kKept);
  thread_local std::size_t made = 0;
  for (std::size_t age = 1; age <= kKept; ++age) {  // the newest first, which are those of a model's current step
    const Entry& entry = entries[(made - age) % kKept];
    if (std::ranges::equal(entry.problems, problems) && entry.scheme == scheme && entry.hardware == hardware &&
        entry.options == options) {
      return entry.plan;
    }
  }
  Entry& entry = entries[made++ % kKept];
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

bool suits_direct_store(const Epilogue& epilogue) {
  constexpr int kMostStride = std::numeric_limits<int>::max();  // a row's bytes are counted in 32 bits
  return epilogue.dtype != DType::float32 && epilogue.row_scale.data == nullptr && epilogue.stride >= 0 &&
         epilogue.stride <= kMostStride;
}

bool suits_buffer(const Product& product) {
  const Epilogue& epilogue = product.epilogue;
  return epilogue.ending == Ending::plain && suits_direct_store(epilogue) && suits_tma(results_of(product));
}

std::string describe(const Plan& plan, Scheme scheme, std::span<const Product> products) {
  const bool exchanged = is_fp8_pair(scheme);
  std::ostringstream text;
  for (const Launch& launch : plan.launches()) {
    const bool is_first = &launch == plan.storage.data();
    text << (is_first ? "  a launch of " : "; then one of ") << launch.schedule.block_count * launch.cluster
         << " blocks";
    if (is_first) text << ", about " << plan.cycles << " cycles";
    if (launch.cluster > 1) text << ", with K cut in " << launch.cluster;
    if (launch.buffers_results) text << ", with a buffer for results";
  }
  text << '\n';
  for (std::size_t g = 0; g < products.size(); ++g) {
    const Tiling& tiling = plan.storage[0].tilings[g];
    text << "  M=" << products[g].a.rows << " N=" << products[g].b.rows << " K=" << products[g].a.cols << ": "
         << tiling.strips * tiling.bands << " tiles of " << (exchanged ? tiling.tokens : kTileRows)
         << " weight rows by " << (exchanged ? kTileRows : tiling.tokens) << " tokens\n";
  }
  return text.str();
}

}  // namespace blockscale::plan::sm90
