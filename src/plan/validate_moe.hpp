// The checks of the calls for mixtures of experts.
#pragma once

#include "blockscale/moe.hpp"

namespace blockscale::plan {

void validate_routed(const Group& product, const Routing& routing, int device);

void validate_layer(const MoeLayer& layer, int device);

}  // namespace blockscale::plan
