// The checks of the arguments of quantizers and conversions.
#pragma once

#include "blockscale/quantize.hpp"
#include "plan/validate.hpp"

namespace blockscale::plan {

/// Whether the global scale comes from an amax.
inline bool is_derived(GlobalScaleMode mode) { return mode == GlobalScaleMode::tensor || mode == GlobalScaleMode::row; }

/// Returns the options with the format's defaults filled in. Having no global scale becomes being given 1.
QuantizeOptions validate_quantize(const DenseView& x, const QuantizedOutput& out, const Context& context,
                                  const QuantizeOptions& options);

void validate_dequantize(const QuantizedView& q, const DenseOutput& out);

/// Checks that `q` has a conversion to `format`.
void validate_conversion(const QuantizedView& q, Format format);

void validate_convert(const QuantizedView& q, const QuantizedOutput& out, const Context& context);

}  // namespace blockscale::plan
