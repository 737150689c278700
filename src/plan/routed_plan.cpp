#include "plan/routed_plan.hpp"

#include "plan/sm80_plan.hpp"
#include "plan/validate.hpp"

namespace blockscale::plan {
namespace {

std::int32_t expected_rows(const RoutedProduct& routed, const GemmOptions& options) {
  const std::int32_t rows = routed.product.a.rows;
  if (options.expected_m != 0) return std::min(static_cast<std::int32_t>(options.expected_m), rows);
  return routed.experts.masked ? rows : ceil_div(rows, routed.experts.count);
}

/// The narrow kernel gives right results however many rows an expert turns out to have, only more slowly.
Route shared_route(const RoutedProduct& routed, Backend backend, std::int32_t expected, const GemmOptions& options) {
  const Product& first = routed.product;
  const Experts& experts = routed.experts;
  if (const std::optional<Route> native = native_route(first, experts, backend, options)) return *native;
  // If two neighbours are aligned, all experts are.
  const Product second = part_of(first, experts, 1);
  const std::int64_t most_blocks = sm80::most_strips(routed, kOctet) * ceil_div(first.b.rows, sm80::kTileRows);
  GemmOptions hints = options;
  hints.expected_m = expected;
  Kernels kernels{allows_narrow(hints) && most_blocks <= kMaxExtent, main_kernel(backend), options.batch_invariant};
  kernels.narrow &= route_of(second, kernels).kernel == Kernel::narrow;
  const Route route = route_of(first, kernels);
  return experts.sources != nullptr || route_of(second, kernels).expands ? expanding(route) : route;
}

}  // namespace

RoutedPlan plan_routed(const RoutedProduct& routed, Backend backend, const GemmOptions& options) {
  const std::int32_t expected = expected_rows(routed, options);
  RoutedPlan plan{routed, shared_route(routed, backend, expected, options), expected, options.tile.tokens, 0};
  if (const std::int64_t rows = std::int64_t{plan.expanded_rows_apart()} * routed.experts.count; rows > kMaxExtent) {
    refuse("a has ", rows, " rows in all, with each expert's rounded up to ", kOctet, "; expected at most ",
           kMaxExtent);
  }
  if (plan.route.expands || spares_expansion(plan.route))
    plan.workspace_bytes = expanded_bytes(plan.expansion(), expanding(plan.route)) + kWorkspaceAlignment;
  return plan;
}

}  // namespace blockscale::plan
