#include "api/hardware.hpp"
#include "cpu/cpu.hpp"
#include "plan/validate_quantize.hpp"

namespace blockscale {

std::size_t quantize_workspace(const Shape& shape, const QuantizeOptions& options) {
  plan::validate_extent({"x"}, shape);
  if (options.global_scale == GlobalScaleMode::tensor) return shape.batches * sizeof(float);
  if (options.global_scale == GlobalScaleMode::row) return shape.batches * shape.rows * sizeof(float);
  return 0;
}

void quantize(const DenseView& x, const QuantizedOutput& out, const Context& context, const QuantizeOptions& options) {
  plan::validate_quantize(x, out, context, options);
  require_support(context.device);
  // With a scale for each row, or batch, and none of those, there is no scale to read and nothing to write.
  const Strided<const float>& given = options.given.array;
  if (x.shape.rows == 0 &&
      (options.global_scale == GlobalScaleMode::row || (given.data != nullptr && given.row_stride != 0)))
    return;
  if (x.shape.batches == 0 && given.data != nullptr && given.batch_stride != 0) return;
  Quantizer quantizer{x, out, options, reinterpret_cast<std::uint32_t*>(context.workspace.data())};
  if (options.rule == Rule::automatic) quantizer.options.rule = Rule::b12x;
  if (context.device == kCpu) {
    cpu::quantize(quantizer);
  } else {
    cuda::quantize(quantizer, context);
  }
}

void dequantize(const QuantizedView& q, const DenseOutput& out, const Context& context) {
  plan::validate_dequantize(q, out);
  require_support(context.device);
  if (plan::is_empty(q.shape)) return;
  if (context.device == kCpu) {
    cpu::dequantize(q, out);
  } else {
    cuda::dequantize(q, out, context);
  }
}

}  // namespace blockscale
