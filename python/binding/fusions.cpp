#include "fusions.hpp"

#include "format/formats.hpp"

namespace blockscale::python {
namespace {

void join_spans(Array& x, InputOptions& input) {
  if (x.ndim < 2)
    refuse(x.name, " has shape ", x.shape_text(), "; expected (..., K / span, span), since spans is True");
  const int outer = --x.ndim - 1;
  input.span = x.shape[outer + 1];
  input.span_stride = x.shape[outer] > 1 && input.span != 0 ? x.strides[outer] : input.span;
  x.shape[outer] *= input.span;
  x.strides[outer] = x.strides[outer + 1];
}

InverseRope read_rope(Reader& in, const Array& x) {
  const std::int64_t rows = matrices(x).shape.rows;
  const Array positions = in.array({"positions"});
  const bool is_int64 = expect_dtype(positions, {kInt32, kInt64}) == 1;
  if (positions.ndim != 1 || positions.shape[0] != rows) {
    refuse("positions has shape ", positions.shape_text(), "; expected (", rows, ",), one for each row of ", x.name);
  }
  return {{positions.data, is_int64, positions.strides[0]},
          read_only(dense(in.array({"cos_sin_cache"}))),
          in.next().cast<std::int64_t>()};
}

std::string describe(const Encoding& encoding) {
  const auto& [format, layout, storage] = encoding;
  return concat(storage.codes == CodeLayout::bytes ? "unpacked " : "", name(format),
                format == Format::fp8_block ? concat(" in blocks of ", sizes_of(format, storage).block_rows, "x128")
                                            : concat(" with ", name(layout), " scales"));
}

}  // namespace

InputOptions read_input(Reader& in, Array& x) {
  InputOptions input;
  if (!in.done() && in.next().cast<bool>()) join_spans(x, input);
  if (!in.done()) input.rope = read_rope(in, x);
  return input;
}

std::optional<Recipe> read_recipe(Reader& in) {
  const ffi::AnyView tag = in.next();
  if (tag == nullptr) return std::nullopt;
  const auto rule = parse_or_default<Rule>({"rule"}, in.next());
  const ffi::AnyView mode = in.next();
  return Recipe{Encoding::from_tag(tag.cast<int>()), rule,
                mode == nullptr ? std::nullopt : std::optional(parse<GlobalScaleMode>({"global_scale"}, mode)),
                in.next()};
}

Factor Recipe::given_scale(Call& call, const Shape& of) const {
  return call.factor({mode == GlobalScaleMode::inverse ? "inverse_global_scale" : "global_scale"}, given, of);
}

Quantization Recipe::quantization(Call& call, const Shape& of) const {
  return {encoding.format, rule, mode, given_scale(call, of), encoding.storage.block_rows};
}

QuantizedOutput Recipe::output(Call& call, ffi::AnyView out) const {
  const HeldView& held = *out.cast<const HeldView*>();
  call.expect_device({"out"}, held.device);
  const QuantizedView& q = held.view;
  if (q.format != encoding.format || q.scale_layout != encoding.layout || q.storage.codes != encoding.storage.codes ||
      sizes_of(q.format, q.storage).block_rows != sizes_of(q.format, encoding.storage).block_rows) {
    refuse("out is ", describe({q.format, q.scale_layout, q.storage}), "; expected ", describe(encoding));
  }
  return writable(q);
}

QuantizedResult Fusions::result(Call& call, ffi::AnyView out, const Shape& shape) const {
  const Recipe& recipe = out_format.value();  // NOLINT(bugprone-unchecked-optional-access): the caller has checked
  const QuantizedOutput output = recipe.output(call, out);
  const Shape expected = side_by_side ? Shape{shape.rows, shape.batches * shape.cols} : shape;
  if (output.shape != expected) refuse("out has shape ", output.shape, "; expected ", expected);
  const auto by_default = output.format == Format::nvfp4 ? GlobalScaleMode::tensor : GlobalScaleMode::given;
  return {output, recipe.rule, recipe.mode.value_or(by_default), recipe.given_scale(call, expected)};
}

Fusions read_fusions(Reader& in, std::optional<Array>& a) {
  if (in.done()) return {};
  Fusions fusions{read_recipe(in), read_recipe(in), in.next().cast<bool>(), {}};
  if (!a && !in.done()) refuse("a is quantized; expected unquantized values with inverse_rope or spans");
  if (a) fusions.input = read_input(in, *a);
  return fusions;
}

}  // namespace blockscale::python
