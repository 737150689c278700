#include "plan/validate_quantize.hpp"

#include <cmath>

#include "plan/checks.hpp"

namespace blockscale::plan {
namespace {

void validate_global_scale_output(const QuantizedOutput& out, const QuantizeOptions& options) {
  const Argument argument{"out", -1, "global_scale"};
  const Strided<float>& stored = out.global_scale;
  const bool dynamic = options.global_scale == GlobalScaleMode::tensor || options.global_scale == GlobalScaleMode::row;
  const bool array = !dynamic && options.given.array.data != nullptr;
  bool by_row = options.global_scale == GlobalScaleMode::row || (array && options.given.array.row_stride != 0);
  bool by_batch = dynamic || (array && options.given.array.batch_stride != 0);
  const Shape scales{stored.row_stride != 0 ? out.shape.rows : 1, 1, stored.batch_stride != 0 ? out.shape.batches : 1};
  validate_pointer(argument, stored.data, sizeof(float), !is_empty(scales));
  validate_distinct_rows(argument, scales, stored.row_stride, stored.batch_stride);
  if (out.shape.rows == 0 || out.shape.batches == 0) by_row = by_batch = false;  // no row needs any
  if (by_row && scales.rows < out.shape.rows) refuse(argument, " has a row stride of 0; expected a scale for each row");
  if (by_batch && scales.batches < out.shape.batches) {
    refuse(argument, " has a batch stride of 0; expected a scale for each batch");
  }

  const Argument given{options.global_scale == GlobalScaleMode::inverse ? "inverse_global_scale" : "global_scale"};
  const float value = options.given.value;
  validate_factor(given, options.given);
  if (dynamic && (options.given.array.data != nullptr || value != 1.0F)) {
    refuse("options.given is set while options.global_scale is '", name(options.global_scale),
           "'; expected 'given' or 'inverse'");
  }
  if (!array && !(value > 0 && std::isfinite(value) && std::isfinite(1.0F / value))) {
    refuse(given, " is ", value, "; expected a positive number that is finite in FP32, as its reciprocal is");
  }
}

}  // namespace

void validate_quantize(const DenseView& x, const QuantizedOutput& out, const Context& context,
                       const QuantizeOptions& options) {
  validate_enum({"rule"}, options.rule);
  validate_enum({"global_scale"}, options.global_scale);
  validate_quantized({"out"}, out);
  validate_dense({"x"}, x, out.shape);
  validate_pointer({"counts"}, options.counts, sizeof(std::int32_t), options.counts != nullptr);

  const auto [rows, cols, batches] = out.shape;
  const std::int64_t blocks = cols / sizes_of(out.format).block;
  validate_distinct_rows({"out", -1, "codes"}, {rows, cols * sizes_of(out.format, out.storage).bits / 8, batches},
                         out.codes.row_stride, out.codes.batch_stride);
  const Shape scales = out.scale_layout == ScaleLayout::plain
                           ? Shape{rows, blocks, batches}
                           : Shape{1, scale_bytes(out.format, out.scale_layout, out.shape), batches};
  validate_distinct_rows({"out", -1, "scales"}, scales, out.scales.row_stride, out.scales.batch_stride);
  validate_global_scale_output(out, options);
  validate_workspace(context, quantize_workspace(x.shape, options), sizeof(float));
}

void validate_dequantize(const QuantizedView& q, const DenseOutput& out) {
  validate_operand({"q"}, q);
  validate_dense({"out"}, out, q.shape);
}

}  // namespace blockscale::plan
