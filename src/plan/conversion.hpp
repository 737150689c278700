// When the narrow kernel on Hopper converts its tokens itself, which saves a launch.
#pragma once

#include "format/input.hpp"
#include "plan/route.hpp"

namespace blockscale::plan {

/// The route of a product that has no experts, with quantized tokens held if that is quicker than expanding them.
Route with_held_tokens(Route route, const Product& product);

/// The route on which that kernel quantizes each a to MXFP8, if it can. The products have one size.
std::optional<Route> quantizing_route(std::span<const Product> products, const Input& input,
                                      const GemmOptions& options);

}  // namespace blockscale::plan
