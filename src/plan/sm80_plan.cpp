#include "plan/sm80_plan.hpp"

#include <algorithm>
#include <bit>

namespace blockscale::plan::sm80 {
namespace {

/// The blocks of a launch, and the stages of one warp of each, with what it costs to start and to end.
struct Load {
  std::int64_t blocks = 0;
  std::int64_t stages = 0;

  /// `strips` is the product's number of strips of tokens.
  void add(const Product& product, std::int64_t strips, const Block& block) {
    constexpr int kFixed = 2;
    const std::int64_t count = strips * block.bands(product.b.rows);
    blocks += count;
    stages += count * (ceil_div(stage_count(product.b.cols), block.warps_a_tile) + kFixed);
  }

  /// In the time that a warp takes for a stage, when this many blocks run at once.
  [[nodiscard]] std::int64_t time(int at_once) const {
    return ceil_div(blocks, at_once) * stages / std::max<std::int64_t>(blocks, 1);
  }
};

Load load_of(std::span<const Product> products, const Block& block) {
  Load load;
  for (const Product& product : products) load.add(product, ceil_div(product.a.rows, block.tokens), block);
  return load;
}

template <class LoadOf>
Block best_narrow_block(int tokens, const Hardware& hardware, LoadOf load_of) {
  const auto time = [&](int warps) {
    return load_of(Block{tokens, warps}).time(hardware.multiprocessors * kResidentBlocks);
  };
  return {tokens, std::ranges::min({8, 4, 2, 1}, {}, time)};
}

Block narrow_block(std::span<const Product> products, const Hardware& hardware) {
  const bool few = std::ranges::all_of(products, [](const Product& product) { return product.a.rows <= kOctet; });
  return best_narrow_block(few ? kOctet : kNarrowTokens, hardware,
                           [&](const Block& block) { return load_of(products, block); });
}

constexpr Block kTiledBlock{kTiledTokens, 1};

}  // namespace

int shared_bytes(const Route& route, const Block& block) {
  if (route.conversion != Conversion::held)
    return shared_bytes(has_fp8_slots(route) ? 8 : 16, block.tokens, block.warps);
  const auto lines = static_cast<int>(std::min<std::int64_t>(round_up(block.lines, kOctet), kMostLines));
  return std::max(lines * kStageK * 2, block.tokens * block.warps * kPartStride * 4);
}

bool suits_narrow(std::span<const Product> products, const Hardware& hardware) {
  // Alone on a multiprocessor, a tiled block takes about as long for a stage as a narrow one, which has twice its
  // warps. It reads the weights less often, so the narrow ones must win clearly.
  const auto time = [&](const Block& block) { return load_of(products, block).time(hardware.multiprocessors); };
  return 2 * time(narrow_block(products, hardware)) < time(kTiledBlock);
}

Block block_of(std::span<const Product> products, const Route& route, const Hardware& hardware) {
  if (route.kernel == Kernel::tiled) return kTiledBlock;
  Block block = narrow_block(products, hardware);
  if (route.conversion != Conversion::held) return block;
  const auto most_lines = [&](int cluster) {
    std::int64_t most = 0;
    for (const Product& product : products)
      most = std::max(most, lines_of(product.a.rows, ceil_div(product.a.cols, cluster)));
    return most;
  };
  // Clusters of more than two are placed unevenly, and on a GPU that is full they start late.
  const bool is_full =
      8 * load_of(products, block).blocks > std::int64_t{7} * kResidentBlocks * hardware.multiprocessors;
  const int cluster = most_lines(1) <= kFewLines ? 1 : most_lines(2) <= kFewLines || is_full ? 2 : kMaxCluster;
  block.cluster = std::min(cluster, block.warps_a_tile);
  block.lines = most_lines(block.cluster);
  return block;
}

Block block_of(const RoutedProduct& routed, Kernel kernel, int expected_rows, const Hardware& hardware) {
  if (kernel == Kernel::tiled) return kTiledBlock;
  const int rows = routed.product.a.rows;
  // An expert often has more rows than expected, and each strip reads the weights again.
  const int tokens = expected_rows <= kOctet / 2 || rows <= kOctet ? kOctet : kNarrowTokens;
  const int strips = routed.experts.masked ? routed.experts.count : std::min(rows, routed.experts.count);
  Block best = best_narrow_block(tokens, hardware, [&](const Block& block) {
    Load load;
    load.add(routed.product, strips, block);
    return load;
  });
  // Each block first looks for its strip. With more and smaller ones, others stream meanwhile.
  best.warps = std::max(kNarrowWarps / 2, best.warps_a_tile);
  const int at_once = hardware.multiprocessors * kResidentBlocks * kNarrowWarps / best.warps;
  if (std::int64_t{strips} * best.bands(routed.product.b.rows) <= at_once) return best;
  constexpr int kFewestStages = 3;
  const int most = std::min(best.warps, stage_count(routed.product.b.cols) / kFewestStages);
  best.tail.blocks = at_once / 3;
  while (best.warps_a_tile << (best.tail.shift + 1) <= most) ++best.tail.shift;
  return best;
}

std::int64_t most_strips(const RoutedProduct& routed, int tokens) {
  const std::int64_t rows = routed.product.a.rows;
  const std::int64_t experts = routed.experts.count;
  if (routed.experts.masked) return experts * ceil_div(rows, tokens);
  const std::int64_t busy = std::min(rows, experts);
  return busy + (rows - busy) / tokens;
}

}  // namespace blockscale::plan::sm80
