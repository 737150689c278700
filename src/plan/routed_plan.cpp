#include "plan/routed_plan.hpp"

#include "plan/sm90_plan.hpp"

namespace blockscale::plan {

RoutedPlan plan_routed(const RoutedProduct& routed, const GemmOptions& options) {
  const auto& [product, experts] = routed;
  const std::int32_t rows = product.a.rows;
  const std::int32_t even = experts.masked ? rows : ceil_div(rows, experts.count);
  const auto expected = options.expected_m != 0 ? std::min(static_cast<std::int32_t>(options.expected_m), rows) : even;
  const Route route = route_of(product, false);
  return {routed, route, expected, sm90::kMaxTokens, static_cast<std::size_t>(expanded_bytes(product.a, route))};
}

}  // namespace blockscale::plan
