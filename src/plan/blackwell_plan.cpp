// No Blackwell GPU has timed these choices. They follow from the bytes that a tile reads.
#include "plan/blackwell_plan.hpp"

#include <algorithm>

#include "plan/refuse.hpp"
#include "plan/sm80_plan.hpp"
#include "plan/tma.hpp"

namespace blockscale::plan::blackwell {
namespace {

/// With fewer, a part saves less time than the second kernel takes.
constexpr int kLeastStagesInPart = 8;
constexpr int kMostParts = 16;

std::optional<Mma> mma_of(Kind a, Kind b, Backend backend) {
  const auto has_e8m0 = [](Kind kind) { return is_mx(kind) || kind == Kind::fp8; };  // fp8's are all 1
  if (a == b && a == Kind::nvfp4) return Mma::nvfp4;
  if (a == b && a == Kind::mxfp4) return Mma::mxfp4;
  if (has_e8m0(a) && has_e8m0(b)) return Mma::mixed;
  if (is_fp8(a) && is_fp8(b) && backend == Backend::sm120) return Mma::fp8_blocks;
  return std::nullopt;
}

bool can_load(const Matrix& x, std::int64_t count, std::int64_t step, Native native) {
  const ByteMatrices codes = codes_of(x, count, step);
  if (is_padded(x, native.mma)) return (x.tiled || x.cols % kStageK == 0) && suits_tma(codes, 32);
  const bool fp6_in_bytes = x.kind == Kind::mxfp6_e2m3 || x.kind == Kind::mxfp6_e3m2;
  return suits_tma(codes) && !(fp6_in_bytes && native.backend == Backend::sm100);
}

/// The narrowest that holds the rows. When they take several tiles, that keeps each on an atom of scales if it can.
int tile_tokens(int rows, int hint, Native native) {
  const int wanted = std::min({rows, hint == 0 ? rows : hint, most_tokens(native)});
  if (native.backend == Backend::sm100) return round_up(wanted, kChunk);
  return wanted > 64 ? most_tokens(native) : round_up(wanted, 2 * kChunk);
}

Tiling tiling_of(const Product& product, int tokens) {
  return {tokens, stage_count(product.a.cols),
          TileOrder::of(ceil_div(product.a.rows, tokens), ceil_div(product.b.rows, kTileRows))};
}

Plan with_ring(Native native, int tokens) {
  Plan plan{};
  plan.slot = Slot::of(native.mma, tokens);
  plan.slots = std::min(limits_of(native.backend).staging_at() / plan.slot.bytes, kMaxSlots);
  plan.parts = 1;
  return plan;
}

}  // namespace

std::optional<Mma> mma_for(const Product& product, const Experts& experts, Backend backend) {
  const std::optional<Mma> mma = mma_of(product.a.kind, product.b.kind, backend);
  if (!mma) return std::nullopt;
  const bool loads = can_load(product.a, experts.count, experts.a.codes, {backend, *mma}) &&
                     can_load(product.b, experts.count, experts.b.codes, {backend, *mma});
  return loads ? mma : std::nullopt;
}

int parts_of(std::span<const Product> products, Native native, const Hardware& hardware, const GemmOptions& options) {
  std::int64_t tiles = 0;
  int parts = kMostParts;
  for (const Product& product : products) {
    const int tokens = tile_tokens(product.a.rows, options.tile.tokens, native);
    tiles += std::int64_t{ceil_div(product.a.rows, tokens)} * ceil_div(product.b.rows, kTileRows);
    parts = std::min(parts, stage_count(product.a.cols) / kLeastStagesInPart);
  }
  const int blocks = std::min(hardware.multiprocessors, Schedule::kMaxBlocks);
  return std::max(std::min(parts, static_cast<int>(blocks / std::max<std::int64_t>(tiles, 1))), 1);
}

Plan make_plan(std::span<const Product> products, Native native, const Hardware& hardware, const GemmOptions& options) {
  const auto tokens_of = [&](const Product& product) {
    return tile_tokens(product.a.rows, options.tile.tokens, native);
  };
  Plan plan = with_ring(native, tokens_of(*std::ranges::max_element(products, {}, tokens_of)));
  plan.parts = parts_of(products, native, hardware, options);
  std::array<Workload, kMaxGroups> workloads{};
  for (std::size_t g = 0; g < products.size(); ++g) {
    const Tiling& tiling = plan.tilings[g] = tiling_of(products[g], tokens_of(products[g]));
    const std::int64_t read =
        std::int64_t{ceil_div(tiling.stages, plan.parts)} * Slot::of(native.mma, tiling.tokens).bytes;
    workloads[g] = {static_cast<std::int32_t>(tiling.order.a_parts * tiling.order.b_parts * plan.parts),
                    read + 2 * kTileRows * tiling.tokens};
  }
  balance(std::span(workloads).first(products.size()), hardware.multiprocessors, plan.schedule);
  return plan;
}

Plan make_plan(const RoutedProduct& routed, Native native, int expected_rows, int hint, const Hardware& hardware) {
  // An expert with more rows than a tile reads its weights twice, so there is room for more than the expected.
  const int likely = static_cast<int>(std::min<std::int64_t>(std::int64_t{2} * expected_rows, routed.product.a.rows));
  const int tokens = tile_tokens(likely, hint, native);
  Plan plan = with_ring(native, tokens);
  plan.tilings[0] = tiling_of(routed.product, tokens);
  const std::int64_t tiles = sm80::most_strips(routed, tokens) * plan.tilings[0].order.b_parts;
  plan.routed_tiles = static_cast<std::uint32_t>(tiles);
  plan.schedule = Schedule::of_rounds(static_cast<int>(std::min<std::int64_t>(tiles, hardware.multiprocessors)));
  return plan;
}

std::string describe(const Plan& plan, std::span<const Product> products) {
  std::string text = concat("  launch of ", plan.schedule.block_count, " blocks, with ", plan.slots, " slots",
                            plan.parts > 1 ? concat("; K cut in ", plan.parts) : "", '\n');
  for (std::size_t g = 0; g < products.size(); ++g) {
    const Tiling& tiling = plan.tilings[g];
    text += concat("    M=", products[g].a.rows, " N=", products[g].b.rows, " K=", products[g].a.cols, ": ",
                   tiling.order.a_parts * tiling.order.b_parts, " tiles of ", kTileRows, " by ", tiling.tokens, '\n');
  }
  return text;
}

}  // namespace blockscale::plan::blackwell
