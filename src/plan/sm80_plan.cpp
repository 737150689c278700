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
    const std::int64_t count = strips * ceil_div(product.b.rows, block.rows());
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

/// Of each one's a.
std::int64_t values_in(std::span<const Product> products) {
  return std::int64_t{products[0].a.rows} * products[0].a.cols;
}

constexpr Block kTiledBlock{kTiledTokens, 1};

}  // namespace

bool suits_narrow(std::span<const Product> products, const Hardware& hardware) {
  // Alone on a multiprocessor, a tiled block takes about as long for a stage as a narrow one, which has twice its
  // warps. It reads the weights less often, so the narrow ones must win clearly.
  const auto time = [&](const Block& block) { return load_of(products, block).time(hardware.multiprocessors); };
  return 2 * time(block_of(products, Kernel::narrow, hardware)) < time(kTiledBlock);
}

Block block_of(std::span<const Product> products, Kernel kernel, const Hardware& hardware) {
  if (kernel == Kernel::tiled) return kTiledBlock;
  const bool few = std::ranges::all_of(products, [](const Product& product) { return product.a.rows <= kOctet; });
  return best_narrow_block(few ? kOctet : kNarrowTokens, hardware,
                           [&](const Block& block) { return load_of(products, block); });
}

Block block_of(const RoutedProduct& routed, Kernel kernel, int expected_rows, const Hardware& hardware) {
  if (kernel == Kernel::tiled) return kTiledBlock;
  const int rows = routed.product.a.rows;
  // An expert often has more rows than expected, and each strip reads the weights again.
  const int tokens = expected_rows <= kOctet / 2 || rows <= kOctet ? kOctet : kNarrowTokens;
  Block best = best_narrow_block(tokens, hardware, [&](const Block& block) {
    Load load;
    load.add(routed.product, routed.experts.masked ? routed.experts.count : std::min(rows, routed.experts.count),
             block);
    return load;
  });
  // Each block first looks for its strip. With more and smaller ones, others stream meanwhile.
  best.warps = std::max(kNarrowWarps / 2, best.warps_a_tile);
  return best;
}

std::int64_t most_strips(const RoutedProduct& routed, int tokens) {
  const std::int64_t rows = routed.product.a.rows;
  const std::int64_t experts = routed.experts.count;
  if (routed.experts.masked) return experts * ceil_div(rows, tokens);
  const std::int64_t busy = std::min(rows, experts);
  return busy + (rows - busy) / tokens;
}

bool rounds_stages(std::span<const Product> products, const Input& input) {
  // Rounding in the loop costs in proportion to the weights, unless reading them takes longer still, as with 8 bits.
  // For this many it takes about as long as rounding first.
  constexpr std::int64_t kMostWeights = 40'000'000;
  const Matrix& b = products[0].b;
  const bool is_cheap = b.bits == 8 || std::int64_t{b.rows} * b.cols <= kMostWeights / std::ssize(products);
  return is_cheap && products[0].a.kind == Kind::bfloat16 && input.is_plain();
}

Quantizing share_quantizing(std::span<const Product> products) {
  constexpr std::int64_t kBytesInCache = 2 << 20;
  const std::int64_t words = std::int64_t{kMaxCluster} * kNarrowWarps;
  const std::int64_t bytes = round_up(2 * values_in(products) + 4 * words, kWorkspaceAlignment);
  const std::uint64_t copies = std::clamp<std::int64_t>(kBytesInCache / bytes / std::ssize(products), 1, 128);
  return {static_cast<int>(std::bit_floor(copies)), bytes};
}

int quantizing_cluster(std::span<const Product> products, const Block& block, const Hardware& hardware) {
  // A pair's barrier takes as long as two runs for each thread. Larger clusters are also placed unevenly, and on a GPU
  // that is full they start late.
  const std::int64_t runs = values_in(products) / (std::int64_t{32} * kNarrowWarps * kRunLength);
  const bool is_full =
      8 * load_of(products, block).blocks > std::int64_t{7} * kResidentBlocks * hardware.multiprocessors;
  return runs <= 2 ? 1 : runs < 16 || is_full ? 2 : kMaxCluster;
}

}  // namespace blockscale::plan::sm80
