// What multiplies a finished sum. Every back end uses these, so equal sums give equal bits.
#pragma once

#include "format/portable.hpp"

namespace blockscale {

/// The part that a column of the output shares.
BLOCKSCALE_INLINE float column_factor(float alpha, float b_global_scale) { return alpha * b_global_scale; }

BLOCKSCALE_INLINE float element_factor(float column, float a_global_scale) { return column * a_global_scale; }

}  // namespace blockscale
