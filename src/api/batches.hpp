// From groups, which may hold batches, to the single products that back ends compute.
#pragma once

#include <vector>

#include "format/product.hpp"

namespace blockscale {

/// Each batch becomes a product of its own, and those that have nothing to write are left out. Batches that share their
/// weights become one taller product where the strides allow, so that the weights are read once.
std::vector<Product> single_products(std::span<const Group> groups);

}  // namespace blockscale
