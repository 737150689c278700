// The plan of a product for experts, as far as it can be made without knowing how many rows each has.
#pragma once

#include "format/experts.hpp"
#include "plan/backend.hpp"
#include "plan/expansion.hpp"

namespace blockscale::plan {

struct RoutedPlan {
  RoutedProduct routed;
  Route route;
  std::int32_t expected_rows;  ///< Of an expert that has any.
  std::int32_t most_tokens;    ///< In a tile of the wide or native kernel, or 0 to leave that open.
  std::size_t workspace_bytes;

  /// All of a is expanded as one matrix, which so does not depend on the routing. Masked experts start at an octet.
  [[nodiscard]] std::int32_t expanded_rows_apart() const {
    return routed.experts.masked ? round_up(routed.product.a.rows, kOctet) : 0;
  }

  /// The kind and size of that matrix.
  [[nodiscard]] Matrix expansion() const {
    Matrix all = routed.product.a;
    if (routed.experts.masked) all.rows = expanded_rows_apart() * routed.experts.count;
    return all;
  }
};

/// There is an expert, and the output has rows and columns.
RoutedPlan plan_routed(const RoutedProduct& routed, Backend backend, const GemmOptions& options);

}  // namespace blockscale::plan
