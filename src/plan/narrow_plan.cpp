#include "plan/narrow_plan.hpp"

#include <algorithm>
#include <bit>

#include "plan/expansion.hpp"

namespace blockscale::plan::narrow {
namespace {

/// In the time that a warp takes for a stage. A block also pays to start and to end.
std::int64_t cost(std::span<const Product> products, std::int64_t strips, int warps, int multiprocessors) {
  constexpr int kFixed = 2;
  std::int64_t blocks = 0;
  std::int64_t total = 0;
  for (const Product& product : products) {
    const std::int64_t count = strips * ceil_div(product.b.rows, block_rows(warps));
    blocks += count;
    total += count * (ceil_div(stage_count(product.b.cols), warps) + kFixed);
  }
  return ceil_div(blocks, multiprocessors * kResidentBlocks) * total / std::max<std::int64_t>(blocks, 1);
}

}  // namespace

int warps_a_tile(std::span<const Product> products, std::int64_t strips, const Hardware& hardware) {
  return std::ranges::min({8, 4, 2, 1}, {},
                          [&](int warps) { return cost(products, strips, warps, hardware.multiprocessors); });
}

Quantizing share_quantizing(std::span<const Product> products) {
  constexpr std::int64_t kBytesInCache = 2 << 20;
  const auto power_within = [](std::int64_t wanted, std::int64_t most) {
    return static_cast<int>(std::bit_floor<std::uint64_t>(std::clamp<std::int64_t>(wanted, 1, most)));
  };
  const std::int64_t values = std::int64_t{products[0].a.rows} * products[0].a.cols;
  const std::int64_t bytes = round_up(2 * values + kMaxCluster * kWarps * sizeof(std::uint32_t), kWorkspaceAlignment);
  // A cluster is worth its barrier if a block alone would take more than a run for each thread.
  return {power_within(values / (32 * kWarps * kRunLength), kMaxCluster),
          power_within(kBytesInCache / bytes / std::ssize(products), 128), bytes};
}

Strips strips_of(const RoutedProduct& routed, int expected_rows) {
  const std::int64_t rows = routed.product.a.rows;
  const std::int64_t experts = routed.experts.count;
  // An expert often has more rows than expected, and each strip reads the weights again.
  const int tokens = expected_rows <= kOctet / 2 || rows <= kOctet ? kOctet : kNarrowTokens;
  if (routed.experts.masked) return {tokens, experts, experts * ceil_div(rows, tokens)};
  const std::int64_t busy = std::min(rows, experts);
  return {tokens, busy, busy + (rows - busy) / tokens};
}

}  // namespace blockscale::plan::narrow
