// From a group whose batches of b are experts to the routed product that back ends compute.
#pragma once

#include "blockscale/moe.hpp"
#include "format/experts.hpp"

namespace blockscale {

/// There is an expert, and the output has rows and columns.
RoutedProduct routed_product(Group group, const Routing& routing);

std::size_t routed_workspace(const RoutedProduct& routed, Backend backend, const GemmOptions& options);

/// The context's workspace is large enough.
void run_routed(const RoutedProduct& routed, Backend backend, const GemmOptions& options, const Context& context);

}  // namespace blockscale
