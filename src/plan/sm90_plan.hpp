// The planner of the wide sm90 kernel: tile shapes, schedule and shared memory, from sizes alone.
#pragma once

#include <algorithm>
#include <string>

#include "plan/backend.hpp"
#include "plan/expansion.hpp"
#include "plan/schedule.hpp"
#include "plan/tile_order.hpp"

// The kernel computes the transpose of the output. It calls rows of b "weight rows" and rows of a "tokens".
// For an FP8 pair the operands are exchanged, names and all: a thread then has two rows of a, and needs only two
// of its scales a stage. Reading one for each of its columns would take a third of shared memory's bandwidth.
namespace blockscale::plan::sm90 {

inline constexpr int kTileRows = 128;
inline constexpr int kMaxTokens = 256;

inline constexpr int kSharedBytes = 226 * 1024;  ///< Leaves the 1 KB that a block of the expansion kernel reserves.
inline constexpr int kBarrierBytes = 256;
inline constexpr int kTermBytes = 2 * kMaxTokens * sizeof(float);  ///< For the epilogue.
inline constexpr int kMaxSlots = 6;  ///< A ring has barriers for this many: one for each two warps.

/// The bounds on a tile's tokens that are tried. Large tiles are the least work, and small ones share out more evenly.
inline constexpr std::array kTileSizes{256, 224, 192, 160, 128, 112, 96, 80, 64, 48, 32, 16};

/// What the planner and the loaders know of a scheme's main loop. Sizes are those of one stage.
struct SchemeTraits {
  int row_bytes;     ///< The codes of a weight row.
  int token_bytes;   ///< The values of a token.
  int scale_bytes;   ///< The scales of a tile.
  int width_step;    ///< The loop is compiled for the numbers of tokens that are multiples of this.
  bool one_ring;     ///< Tokens and weights are read at the same time, so they share slots and barriers.
  int fixed_cycles;  ///< What a stage costs however few tokens it has.
  int widest = kMaxTokens;
  int sixteenths = 9;  ///< How much of the tensor cores' time adds to that cost.
  int depth = 1;       ///< A stage is this many times kStageK.
};

constexpr SchemeTraits traits_of(Scheme scheme) {
  constexpr std::array<SchemeTraits, kSchemes> kTraits{{
      {64, 256, 1024, 8, false, 500},                       // nvfp4_f16
      {64, 256, 1024, 16, false, 550},                      // nvfp4_bf16
      {64, 256, 512, 16, false, 590},                       // mxfp4_bf16
      {96, 256, 512, 16, false, 820},                       // mxfp6_bf16
      {128, 256, 512, 32, false, 820},                      // mxfp6_bytes_bf16
      {128, 256, 512, 16, false, 640},                      // e4m3_bf16
      {128, 256, 1024, 32, false, 1100, 128},               // e4m3_blocks_bf16
      {128, 256, 0, 32, false, 400},                        // e4m3_f16
      {128, 256, 1024, 32, false, 800, 128},                // e4m3_blocks_f16
      {128, 128, 0, 64, true, 370},                         // fp8_plain
      {128, 128, 1024, 64, true, 460},                      // fp8_blocks
      {128, 128, 1536, 64, true, 500},                      // fp8_row_blocks
      {64, 256, 1024, 32, false, 720},                      // nvfp4_bf16_ordered
      {64, 256, 512, 32, false, 800},                       // mxfp4_bf16_ordered
      {128, 256, 9216, 16, false, 850, kMaxTokens, 14, 2},  // mxfp4_fp8
      {64, 128, 5120, 32, false, 730, 128, 21},             // mxfp4_fp8_blocks
  }};
  return kTraits[static_cast<int>(scheme)];
}

/// Split tokens have two for each of the weights'.
constexpr int stages_of(const Route& route, int k) {
  return ceil_div(stage_count(k), traits_of(route.scheme).depth) * (route.splits ? 2 : 1);
}

/// Tokens are loaded this many at a time. Those of such a box of an FP8 pair share their block scale, if any do.
constexpr int token_box(Scheme scheme) { return is_fp8_pair(scheme) ? 64 : reads_a_in_place(scheme) ? 32 : kOctet; }

// The cost model, in cycles of one multiprocessor, fitted to an H100.

/// Decoding and wgmma overlap only in part, so a stage costs some of each until a tile is wide enough to hide it.
/// With every multiprocessor at work, L2 gives each about 56 bytes a cycle.
constexpr int stage_cycles(const SchemeTraits& traits, int tokens) {
  const int tensor_cores = tokens * traits.token_bytes / 32;
  const int loads = (tokens * traits.token_bytes + kTileRows * traits.row_bytes) / 56;
  return std::max({tensor_cores * 33 / 32, tensor_cores * traits.sixteenths / 16 + traits.fixed_cycles, loads});
}

/// A tile also pays to start its loop and to store its results, and if it is cut, to add up its parts.
constexpr int ending_cycles(int tokens, int cluster) { return cluster == 1 ? 1500 + 8 * tokens : 2000 + 48 * tokens; }

/// The greatest width that has a loop and is within a bound, or else the least.
constexpr int widest_within(const SchemeTraits& traits, int bound) {
  return std::max(traits.width_step, std::min(bound, traits.widest) / traits.width_step * traits.width_step);
}

/// Of equal strips, as few as `widest` allows.
constexpr int even_width(const SchemeTraits& traits, int tokens, int widest) {
  return round_up(ceil_div(tokens, ceil_div(tokens, widest)), traits.width_step);
}

struct Problem {
  std::int32_t m;
  std::int32_t n;
  std::int32_t stages;
  bool suits_buffer = false;

  bool operator==(const Problem&) const = default;
};

/// How one group is cut: into strips of tokens, and bands of kTileRows weight rows.
struct Tiling {
  std::int32_t tokens;
  std::int32_t strips;
  std::int32_t bands;
  std::int32_t stages;        ///< For each block that shares a tile.
  std::int32_t extra_stages;  ///< This many of them have one more.
  TileOrder order;
  bool bands_first;  ///< To the order, bands are the parts of a.

  [[nodiscard]] BLOCKSCALE_INLINE int first_stage(int rank) const {
    return rank * stages + std::min(rank, extra_stages);
  }
};

/// A team's shared memory, sized for the widest of its tiles: a ring of tokens, a ring of weights, and at the very end
/// the epilogue's terms and the barriers. With one ring, each slot of weights is followed by its tokens, and the ring
/// by any buffer for results.
struct SharedLayout {
  std::uint8_t octets;
  std::uint8_t token_slots;
  std::uint8_t weight_slots;

  /// In a ring of their own FP8 tokens may fill only half a slot, since it may have to hold a tile's 16-bit results.
  [[nodiscard]] constexpr int token_slot_bytes(const SchemeTraits& traits) const {
    return octets * (traits.one_ring ? kOctet * traits.token_bytes : kOctetBytes);
  }
  [[nodiscard]] constexpr int codes_offset(const SchemeTraits& traits) const {
    return token_slots * token_slot_bytes(traits);
  }
  [[nodiscard]] constexpr int bytes(const SchemeTraits& traits) const {
    return codes_offset(traits) + weight_slots * weight_slot_bytes(traits) + kTermBytes + kBarrierBytes;
  }

  /// A slot of weights holds its codes and then its scales. Swizzled codes must start at a multiple of 1 KB.
  static constexpr int weight_slot_bytes(const SchemeTraits& traits) {
    return kTileRows * traits.row_bytes + round_up(traits.scale_bytes, 1024);
  }
};

/// For the 16-bit results of a tile.
constexpr int buffer_bytes(int tokens) { return 2 * kTileRows * tokens; }

/// For tiles of up to this many tokens, in all shared memory but what is `reserved`.
SharedLayout lay_out(Scheme scheme, int tokens, int reserved);

/// Where a tile is.
struct Place {
  int group;
  int expert;
  Rows a_rows;
  int skipped;  ///< The first of those, which are a neighbour's.
  Rows b_rows;
  bool shares_b;  ///< Other tiles read those too.
};

struct Extent {
  int tokens;
  int weight_rows;
};

BLOCKSCALE_INLINE Place place_of(int group, const Tiling& tiling, unsigned tile, Extent extent, bool exchanged) {
  const auto part = [](unsigned number, int size, int all) {
    return Rows{static_cast<int>(number) * size, std::min(size, all - static_cast<int>(number) * size)};
  };
  const auto [inner, outer] = tiling.order.place_of(tile);
  const Rows tokens = part(tiling.bands_first ? outer : inner, tiling.tokens, extent.tokens);
  const Rows weights = part(tiling.bands_first ? inner : outer, kTileRows, extent.weight_rows);
  return {group,
          0,
          exchanged ? weights : tokens,
          0,
          exchanged ? tokens : weights,
          (exchanged ? tiling.bands : tiling.strips) > 1};
}

/// All that a block needs for its first tile. To find it from the schedule would take the block most of a microsecond.
struct alignas(16) Opening {
  std::int32_t a_first;
  std::int32_t b_first;
  std::uint8_t a_last;  ///< Counted from the first, like the next.
  std::uint8_t b_last;
  std::uint8_t group;
  bool shares_b;
  bool is_only;
  SharedLayout layout;

  [[nodiscard]] BLOCKSCALE_INLINE Place place() const {
    return {group, 0, {a_first, a_last + 1}, 0, {b_first, b_last + 1}, shares_b};
  }
};

using Openings = std::array<Opening, 144>;  ///< For the multiprocessors of a whole Hopper chip.

/// The clusters of that size that a launch can have.
constexpr int most_clusters(const Hardware& hardware, int size) {
  return std::min<int>(size == 1 ? hardware.multiprocessors : hardware.clusters[size], std::tuple_size_v<Openings>);
}

struct Launch {
  Schedule schedule;  ///< Of clusters, if tiles are cut along K. Each then has one tile.
  std::array<Tiling, kMaxGroups> tilings;
  Openings openings;
  std::int32_t cluster;  ///< The blocks that share a tile, each summing a part of K.
  bool buffers_results;  ///< Shared memory has room for a tile's, after the ring.
};

/// If the tiles of a lone product would leave most blocks idle in their last round, a second launch has those.
struct Plan {
  std::array<Launch, 2> storage;
  std::size_t count;
  std::int64_t cycles;  ///< The model's estimate.

  [[nodiscard]] std::span<const Launch> launches() const { return {storage.data(), count}; }
};

/// Plans from 1 to kMaxGroups problems, with no size of 0.
Plan make_plan(std::span<const Problem> problems, Scheme scheme, const Hardware& hardware, const GemmOptions& options);

/// The same, remembering this thread's recent answers. The result lasts until the thread's next call.
const Plan& cached_plan(std::span<const Problem> problems, Scheme scheme, const Hardware& hardware,
                        const GemmOptions& options);

/// Whether an ordered scheme's slower decoding costs these products less than an expansion does.
bool suits_ordered(std::span<const Product> products, Scheme expanded, Scheme ordered, const Hardware& hardware);

/// Whether results that are aligned can be finished in the registers where wgmma leaves them.
bool suits_direct_store(const Epilogue& epilogue);

/// Whether the results of an FP8 pair can go through a buffer in shared memory, and on from there by TMA.
bool suits_buffer(const Product& product);

/// Calls visit(products, plan) for each share of a pass.
template <class Visit>
void for_each_plan(std::span<const Product> products, const Route& route, const Hardware& hardware,
                   const GemmOptions& options, Visit visit) {
  for_each_share(products, [&](std::span<const Product> launched) {
    std::array<Problem, kMaxGroups> problems{};
    std::ranges::transform(launched, problems.begin(), [&](const Product& product) {
      const int stages = stages_of(route, product.a.cols);
      if (!is_fp8_pair(route.scheme)) return Problem{product.a.rows, product.b.rows, stages};
      return Problem{product.b.rows, product.a.rows, stages, suits_buffer(product)};
    });
    visit(launched, cached_plan({problems.data(), launched.size()}, route.scheme, hardware, options));
  });
}

std::string describe(const Plan& plan, Scheme scheme, std::span<const Product> products);

}  // namespace blockscale::plan::sm90
