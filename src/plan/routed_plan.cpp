#include "plan/routed_plan.hpp"

#include "plan/narrow_plan.hpp"
#include "plan/validate.hpp"

namespace blockscale::plan {
namespace {

std::int32_t expected_rows(const RoutedProduct& routed, const GemmOptions& options) {
  const std::int32_t rows = routed.product.a.rows;
  if (options.expected_m != 0) return std::min(static_cast<std::int32_t>(options.expected_m), rows);
  return routed.experts.masked ? rows : ceil_div(rows, routed.experts.count);
}

/// The narrow kernel gives the same results however many rows an expert turns out to have, only more slowly.
Route shared_route(const RoutedProduct& routed, std::int32_t expected, const GemmOptions& options) {
  const auto& [product, experts] = routed;
  Product typical = product;
  typical.a.rows = expected;
  const std::int64_t most_blocks =
      narrow::strips_of(routed, expected).most * ceil_div(product.b.rows, narrow::kTileRows);
  const bool narrow = is_narrow(typical, options) && most_blocks <= kMaxExtent;
  // If two neighbours are aligned alike, all experts are.
  Route route = route_of(product, narrow);
  if (route != route_of(part_of(product, experts, experts.count > 1 ? 1 : 0), narrow)) route = route_of(product, false);
  route.expands |= experts.sources != nullptr && route.kernel == Kernel::narrow;
  return route;
}

}  // namespace

RoutedPlan plan_routed(const RoutedProduct& routed, const GemmOptions& options) {
  const std::int32_t expected = expected_rows(routed, options);
  RoutedPlan plan{routed, shared_route(routed, expected, options), expected, options.tile.tokens, 0};
  if (const std::int64_t rows = std::int64_t{plan.expanded_rows_apart()} * routed.experts.count; rows > kMaxExtent) {
    refuse("a has ", rows, " rows in all, with each expert's rounded up to ", kOctet, "; expected at most ",
           kMaxExtent);
  }
  if (plan.route.expands) plan.workspace_bytes = expanded_bytes(plan.expansion(), plan.route) + kWorkspaceAlignment;
  return plan;
}

}  // namespace blockscale::plan
