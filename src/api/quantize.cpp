#include "api/sweep.hpp"
#include "plan/validate_quantize.hpp"

namespace blockscale {
namespace {

/// With no elements, only global scales are left to write.
CopyGlobalScale scales_of_nothing(const QuantizedOutput& out, const QuantizeOptions& options) {
  CopyGlobalScale pass{options.given, out, options.global_scale == GlobalScaleMode::inverse};
  if (plan::is_derived(options.global_scale)) {
    with_rules(out.format, options.rule, [&]<class Rules>(std::type_identity<Rules>) {
      pass.from.value = Rules::global_scale(0, options.rule).stored;
    });
  }
  if (options.global_scale == GlobalScaleMode::row && out.shape.rows == 0) pass.out.global_scale = {};
  return pass;
}

}  // namespace

std::size_t quantize_workspace(const Shape& shape, const QuantizeOptions& options) {
  plan::validate_extent({"x"}, shape);
  return options.global_scale == GlobalScaleMode::tensor ? shape.batches * sizeof(float) : 0;
}

void quantize_checked(const Quantizer& quantizer, const Context& context) {
  if (plan::is_empty(quantizer.x.shape)) {
    sweep(scales_of_nothing(quantizer.out, quantizer.options), context);
  } else if (context.device == kCpu) {
    cpu::quantize(quantizer);
  } else {
    cuda::quantize(quantizer, context);
  }
}

void quantize(const DenseView& x, const QuantizedOutput& out, const Context& context, const QuantizeOptions& options) {
  const QuantizeOptions filled = plan::validate_quantize(x, out, context, options);
  require_support(context.device);
  quantize_checked({x, Destination(out), filled, reinterpret_cast<std::uint32_t*>(context.workspace.data())}, context);
}

void dequantize(const QuantizedView& q, const DenseOutput& out, const Context& context) {
  plan::validate_dequantize(q, out);
  require_support(context.device);
  sweep(Dequantize{q, out}, context);
}

}  // namespace blockscale
