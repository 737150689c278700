#include "plan/validate_quantize.hpp"

#include <cmath>

#include "blockscale/convert.hpp"
#include "format/output.hpp"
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

QuantizeOptions with_defaults(const QuantizedOutput& out, QuantizeOptions options) {
  const bool scaled = has_global_scale(out, options);
  if (scaled && out.format == Format::fp8_block) {
    refuse("global_scale is set; expected none for fp8_block, whose block scales are FP32");
  }
  if (is_mx(out.format)) {
    if (options.rule == Rule::automatic) options.rule = scaled ? Rule::global : Rule::ceil;
    if (scaled && options.rule != Rule::global) {
      refuse("rule is '", name(options.rule), "'; expected 'global', the one MX rule that has a global scale");
    }
  }
  if (out.format == Format::nvfp4 && options.rule == Rule::automatic) options.rule = Rule::b12x;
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

/// Along which axes a global scale takes more than one value.
struct Varies {
  bool by_row;
  bool by_batch;
};

Varies axes_of(const Factor& factor) {
  const Strided<const float>& array = factor.array;
  return {array.data != nullptr && array.row_stride != 0, array.data != nullptr && array.batch_stride != 0};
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

QuantizeOptions validate_quantize(const DenseView& x, const QuantizedOutput& out, const Context& context,
                                  const QuantizeOptions& options) {
  validate_enum({"global_scale"}, options.global_scale);
  validate_output(out);
  validate_rule(out.format, options.rule);
  validate_dense({"x"}, x, out.shape);
  validate_pointer({"counts"}, options.counts, sizeof(std::int32_t), options.counts != nullptr);
  const QuantizeOptions filled = with_defaults(out, options);
  validate_given(options);
  const GlobalScaleMode mode = filled.global_scale;
  validate_global_scale_output(out, has_global_scale(out, options),
                               is_derived(mode) ? Varies{mode == GlobalScaleMode::row, true} : axes_of(options.given));
  validate_workspace(context, quantize_workspace(x.shape, filled), sizeof(float));
  return filled;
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
