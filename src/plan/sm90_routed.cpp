#include "plan/sm90_routed.hpp"

namespace blockscale::plan::sm90 {

Cuts cuts_of(const RoutedPlan& plan, int blocks) {
  const SchemeTraits traits = traits_of(plan.route.scheme);
  const int n = plan.routed.product.b.rows;
  const bool exchanged = is_fp8_pair(plan.route.scheme);
  Cuts result{Divisor::of(blocks), Divisor::of(stages_of(plan.route, plan.routed.product.a.cols)), {}, {}, {}};
  for (std::size_t i = 0; i < kCutSizes.size(); ++i) {
    const int widest = widest_within(traits, plan.most_tokens != 0 ? plan.most_tokens : kCutSizes[i]);
    const int a_rows = exchanged ? kTileRows : widest;
    const int b_rows = exchanged ? even_width(traits, n, widest) : kTileRows;
    const auto parts = static_cast<std::uint32_t>(ceil_div(n, b_rows));
    result.of_a[i] = {a_rows, Divisor::of(a_rows)};
    result.of_b[i] = {b_rows, parts, static_cast<float>(parts) / static_cast<float>(blocks), Divisor::of(parts)};
  }
  for (int i = 0; i < std::ssize(result.layouts); ++i) {
    result.layouts[i] = lay_out(plan.route.scheme, (i + 1) * kOctet, kExpertTableBytes);
  }
  return result;
}

std::int64_t most_rounds(const RoutedPlan& plan, const Cuts& cuts, int experts, int blocks) {
  const Cut cut = cuts.at(0, plan.route.scheme);
  const std::int64_t rows = plan.routed.product.a.rows;
  const std::int64_t busy = std::min<std::int64_t>(rows, experts);
  const std::int64_t pieces = plan.routed.experts.masked ? experts * ceil_div(rows, cut.a.rows)
                                                         : (rows + busy * (cut.a.rows + kOctet - 2)) / cut.a.rows;
  return ceil_div(pieces * cut.b.parts, blocks);
}

}  // namespace blockscale::plan::sm90
