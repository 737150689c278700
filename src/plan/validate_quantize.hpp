// The checks of the quantizers' arguments.
#pragma once

#include "blockscale/quantize.hpp"
#include "plan/validate.hpp"

namespace blockscale::plan {

void validate_quantize(const DenseView& x, const QuantizedOutput& out, const Context& context,
                       const QuantizeOptions& options);

void validate_dequantize(const QuantizedView& q, const DenseOutput& out);

}  // namespace blockscale::plan
