#include "plan/narrow_plan.hpp"

#include <algorithm>

#include "plan/expansion.hpp"

namespace blockscale::plan::narrow {
namespace {

/// In the time that a warp takes for a stage. A block also pays to start and to end.
std::int64_t cost(std::span<const Product> products, int warps, int multiprocessors) {
  constexpr int kFixed = 2;
  std::int64_t blocks = 0;
  std::int64_t total = 0;
  for (const Product& product : products) {
    const std::int64_t count = ceil_div(product.b.rows, block_rows(warps));
    blocks += count;
    total += count * (ceil_div(stage_count(product.b.cols), warps) + kFixed);
  }
  return ceil_div(blocks, multiprocessors * kResidentBlocks) * total / std::max<std::int64_t>(blocks, 1);
}

}  // namespace

int warps_a_tile(std::span<const Product> products, const Hardware& hardware) {
  return std::ranges::min({8, 4, 2, 1}, {}, [&](int warps) { return cost(products, warps, hardware.multiprocessors); });
}

}  // namespace blockscale::plan::narrow
