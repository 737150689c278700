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
  std::int32_t most_tokens;    ///< In a tile.
  std::size_t workspace_bytes;
};

/// There is an expert, and the output has rows and columns.
RoutedPlan plan_routed(const RoutedProduct& routed, const GemmOptions& options);

}  // namespace blockscale::plan
