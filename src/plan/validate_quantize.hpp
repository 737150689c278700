// The checks of the arguments of quantizers and conversions.
#pragma once

#include "blockscale/quantize.hpp"
#include "plan/validate.hpp"

namespace blockscale::plan {

/// Whether the global scale comes from an amax.
inline bool is_derived(GlobalScaleMode mode) { return mode == GlobalScaleMode::tensor || mode == GlobalScaleMode::row; }

/// Along which axes a global scale takes more than one value.
struct Varies {
  bool by_row;
  bool by_batch;
};

inline Varies axes_of(const Factor& factor) {
  const Strided<const float>& array = factor.array;
  return {array.data != nullptr && array.row_stride != 0, array.data != nullptr && array.batch_stride != 0};
}

/// For options whose defaults are filled in.
inline Varies axes_of(const QuantizeOptions& options) {
  const GlobalScaleMode mode = options.global_scale;
  return is_derived(mode) ? Varies{mode == GlobalScaleMode::row, true} : axes_of(options.given);
}

inline bool has_global_scale(const Quantization& quantization) {
  return quantization.format == Format::nvfp4 || quantization.format == Format::fp8 || quantization.global_scale;
}

inline Storage storage_of(const Quantization& quantization) {
  const bool is_default = quantization.format == Format::fp8_block && quantization.block_rows == 0;
  return {CodeLayout::packed, is_default ? 1 : quantization.block_rows};
}

/// For matrices of `shape`.
void validate_input(const InputOptions& input, const Shape& shape);

/// Returns the options with the format's defaults filled in. Having no global scale becomes being given 1.
QuantizeOptions validate_quantize(const DenseView& x, const QuantizedOutput& out, const Context& context,
                                  const QuantizeOptions& options);

/// Returns the same for a product's `quantize_a`, whose format is valid.
QuantizeOptions validate_quantization(const Quantization& quantization);

/// For a product whose result has `shape`.
void validate_result(const Argument& argument, const QuantizedResult& result, const Shape& shape);

void validate_dequantize(const QuantizedView& q, const DenseOutput& out);

/// Checks that `q` has a conversion to `format`.
void validate_conversion(const QuantizedView& q, Format format);

void validate_convert(const QuantizedView& q, const QuantizedOutput& out, const Context& context);

}  // namespace blockscale::plan
