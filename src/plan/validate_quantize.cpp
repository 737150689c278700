#include "plan/validate_quantize.hpp"

#include <cmath>
#include <utility>

#include "blockscale/convert.hpp"
#include "format/output.hpp"
#include "format/rules.hpp"
#include "plan/checks.hpp"

namespace blockscale::plan {
namespace {

bool is_mx(Format format) { return format >= Format::mxfp4 && format <= Format::mxfp8; }

void validate_rule(Format format, Rule rule) {
  validate_enum({"rule"}, rule);
  const auto [first, last] = format == Format::nvfp4 ? std::pair(Rule::b12x, Rule::modelopt)
                             : is_mx(format)         ? std::pair(Rule::ceil, Rule::global)
                                                     : std::pair(Rule::pow2, Rule::pow2);
  if (rule == Rule::automatic || (rule >= first && rule <= last)) return;
  std::string known = "'auto'";
  for (auto i = static_cast<int>(first); i <= static_cast<int>(last); ++i) {
    known += concat(", '", name(static_cast<Rule>(i)), "'");
  }
  refuse("rule is '", name(rule), "'; expected one of ", known, " for ", name(format));
}

void validate_given(const QuantizeOptions& options) {
  const Argument given{options.global_scale == GlobalScaleMode::inverse ? "inverse_global_scale" : "global_scale"};
  const float value = options.given.value;
  const bool array = options.given.array.data != nullptr;
  validate_factor(given, options.given);
  if (is_derived(options.global_scale) && (array || value != 1.0F)) {
    refuse("options.given is set while options.global_scale is '", name(options.global_scale),
           "'; expected 'given' or 'inverse'");
  }
  if (!array && !(value > 0 && std::isfinite(value) && std::isfinite(1.0F / value))) {
    refuse(given, " is ", value, "; expected a positive number that is finite in FP32, as its reciprocal is");
  }
  if (!is_derived(options.global_scale) && options.rule == Rule::pow2) {
    refuse("rule is 'pow2' while ", given, " is given; expected a scale that the rule derives: 'tensor' or 'row'");
  }
}

/// GlobalScaleMode::tensor is also what a caller who sets nothing passes, so alone it does not ask for one.
bool has_global_scale(const QuantizedOutput& out, const QuantizeOptions& options) {
  return out.format == Format::nvfp4 || out.format == Format::fp8 || out.global_scale.data != nullptr ||
         options.global_scale != GlobalScaleMode::tensor;
}

/// Returns the options with the format's defaults filled in. Having no global scale becomes being given 1.
QuantizeOptions validate_recipe(Format format, bool scaled, QuantizeOptions options) {
  validate_enum({"global_scale"}, options.global_scale);
  validate_rule(format, options.rule);
  if (scaled && format == Format::fp8_block) {
    refuse("global_scale is set; expected none for fp8_block, whose block scales are FP32");
  }
  if (scaled && is_mx(format)) {
    if (options.rule != Rule::automatic && options.rule != Rule::global) {
      refuse("rule is '", name(options.rule), "'; expected 'global', the one MX rule that has a global scale");
    }
    options.rule = Rule::global;
  }
  validate_given(options);
  options.rule = resolved(options.rule, format);
  if (!scaled) options.global_scale = GlobalScaleMode::given;
  return options;
}

void validate_output(const QuantizedOutput& out) {
  validate_quantized({"out"}, out);
  if (out.storage.codes == CodeLayout::prepared) {
    refuse("out.storage.codes is 'prepared'; expected row-major codes, since only prepare writes those");
  }
  const auto [rows, cols, batches] = out.shape;
  const FormatSizes sizes = sizes_of(out.format, out.storage);
  validate_distinct_rows({"out", -1, "codes"}, {rows, cols * sizes.bits / 8, batches}, out.codes.row_stride,
                         out.codes.batch_stride);
  const bool plain = out.scale_layout == ScaleLayout::plain;
  const Shape scales{plain ? ceil_div(rows, sizes.block_rows) : 1,
                     scale_bytes(out.format, out.scale_layout, {plain ? 1 : rows, cols}, out.storage), batches};
  validate_distinct_rows({"out", -1, "scales"}, scales, out.scales.row_stride, out.scales.batch_stride);
}

void validate_global_scale_output(const QuantizedOutput& out, bool needed, const Varies& varies) {
  const Argument argument{"out", -1, "global_scale"};
  const Strided<float>& stored = out.global_scale;
  if (!needed && stored.data == nullptr) return;
  const Shape scales = global_scales_of(out);
  validate_pointer(argument, stored.data, sizeof(float), !is_empty(scales));
  validate_distinct_rows(argument, scales, stored.row_stride, stored.batch_stride);
  if (out.shape.rows == 0 || out.shape.batches == 0) return;  // no row needs any
  if (varies.by_row && scales.rows < out.shape.rows) {
    refuse(argument, " has a row stride of 0; expected a scale for each row");
  }
  if (varies.by_batch && scales.batches < out.shape.batches) {
    refuse(argument, " has a batch stride of 0; expected a scale for each batch");
  }
}

}  // namespace

void validate_input(const InputOptions& input, const Shape& shape) {
  const auto divides_rows = [&](std::int64_t length) {
    return length > 0 && length <= kMaxExtent && length % kRunLength == 0 && shape.cols % length == 0;
  };
  if (input.span != 0 && !divides_rows(input.span)) {
    refuse("span is ", input.span, "; expected a multiple of 16 that divides K = ", shape.cols);
  }
  if (input.span == 0 && input.span_stride != 0)
    refuse("span_stride is ", input.span_stride, "; expected 0, as span is");
  if (!input.rope) return;
  const auto& [positions, cache, head_dim] = *input.rope;
  if (!divides_rows(head_dim))
    refuse("head_dim is ", head_dim, "; expected a multiple of 16 that divides K = ", shape.cols);
  validate_dense({"cos_sin_cache"}, cache, {cache.shape.rows, cache.shape.cols});
  if (cache.shape.cols % kRunLength != 0 || cache.shape.cols > head_dim) {
    refuse("cos_sin_cache has ", cache.shape.cols, " columns; expected a multiple of 16 up to head_dim = ", head_dim);
  }
  validate_pointer({"positions"}, positions.data, positions.is_int64 ? sizeof(std::int64_t) : sizeof(std::int32_t),
                   !is_empty(shape));
}

QuantizeOptions validate_quantize(const DenseView& x, const QuantizedOutput& out, const Context& context,
                                  const QuantizeOptions& options) {
  validate_output(out);
  validate_dense({"x"}, x, out.shape);
  validate_input(options.input, x.shape);
  validate_pointer({"counts"}, options.counts, sizeof(std::int32_t), options.counts != nullptr);
  const bool scaled = has_global_scale(out, options);
  const QuantizeOptions filled = validate_recipe(out.format, scaled, options);
  validate_global_scale_output(out, scaled, axes_of(filled));
  validate_workspace(context, quantize_workspace(x.shape, filled), sizeof(float));
  return filled;
}

QuantizeOptions validate_quantization(const Quantization& quantization) {
  const bool scaled = has_global_scale(quantization);
  return validate_recipe(
      quantization.format, scaled,
      {quantization.rule, quantization.global_scale.value_or(GlobalScaleMode::row), quantization.given});
}

void validate_result(const Argument& argument, const QuantizedResult& result, const Shape& shape) {
  const QuantizedOutput& out = result.out;
  const Format format = out.format;
  validate_output(out);
  if (format != Format::mxfp8 && format != Format::mxfp4 && format != Format::nvfp4) {
    refuse("out_format is '", name(format), "'; expected 'mxfp8', 'mxfp4' or 'nvfp4'");
  }
  if (const int block = sizes_of(format).block; shape.cols % block != 0) {
    refuse("b has N = ", shape.cols, "; expected a multiple of ", block, " for a result in ", name(format));
  }
  const Shape side_by_side{shape.rows, shape.batches * shape.cols};
  if (out.shape != shape && out.shape != side_by_side) {
    refuse(argument, " has shape ", out.shape, "; expected ", shape,
           shape == side_by_side ? "" : concat(", or ", side_by_side, " for batches side by side"));
  }
  const Factor& given = result.given;
  const bool scaled = format == Format::nvfp4;
  if (!scaled && (result.global_scale != GlobalScaleMode::given || given.array.data != nullptr || given.value != 1.0F ||
                  out.global_scale.data != nullptr)) {
    refuse("out_format has a global_scale; expected none for a result in ", name(format));
  }
  if (is_derived(result.global_scale)) {
    refuse("out_format has the global_scale '", name(result.global_scale),
           "'; expected a given value, since each part of the result is written before the rest is known");
  }
  validate_recipe(format, scaled, {result.rule, result.global_scale, given});
  if (out.shape != shape && axes_of(given).by_batch) {
    refuse("global_scale varies by batch; expected one that all batches share, as they lie side by side");
  }
  validate_global_scale_output(out, scaled, axes_of(given));
  if (!std::in_range<std::int32_t>(out.global_scale.row_stride)) {
    refuse(argument.dot("global_scale"), " has a row stride of ", out.global_scale.row_stride, "; expected 32 bits");
  }
}

void validate_dequantize(const QuantizedView& q, const DenseOutput& out) {
  validate_operand({"q"}, q);
  validate_dense({"out"}, out, q.shape);
}

void validate_conversion(const QuantizedView& q, Format format) {
  validate_shape({"q"}, q.format, q.scale_layout, q.shape, q.storage);
  validate_enum({"format"}, format);
  const bool has_mx_form = q.format == Format::fp8_block;
  if (format != q.format && !(has_mx_form && format == Format::mxfp8)) {
    refuse("format is '", name(format), "'; expected '", name(q.format), "', as in q",
           has_mx_form ? ", or 'mxfp8'" : "");
  }
}

void validate_convert(const QuantizedView& q, const QuantizedOutput& out, const Context& context) {
  validate_operand({"q"}, q);
  validate_workspace(context, convert_workspace(q, out.format), sizeof(float));
  validate_output(out);
  if (out.shape != q.shape) refuse("out has shape ", out.shape, "; expected ", q.shape);
  const int block_rows = sizes_of(q.format, q.storage).block_rows;
  if (out.format == q.format && sizes_of(out.format, out.storage).block_rows != block_rows) {
    refuse("out.storage.block_rows is ", out.storage.block_rows, "; expected ", block_rows, ", as in q");
  }
  const Factor& global = q.global_scale;
  validate_global_scale_output(out, global.array.data != nullptr || global.value != 1.0F, axes_of(global));
}

}  // namespace blockscale::plan
