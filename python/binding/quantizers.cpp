// Quantizers, conversions and prepared weights.
#include <tvm/ffi/container/array.h>

#include <utility>

#include "format/formats.hpp"
#include "fusions.hpp"
#include "plan/prepared.hpp"
#include "plan/validate_quantize.hpp"

namespace blockscale::python {
namespace {

/// (batches, rows, K)
Shape read_shape(Reader& in) {
  const auto batches = in.next().cast<std::int64_t>();
  return {in.next().cast<std::int64_t>(), in.next().cast<std::int64_t>(), batches};
}

/// (a name for matrices, their shape, a recipe). Refuses what would otherwise be found in their new QTensor.
ffi::Any check_quantizable(Reader& in) {
  const auto argument = in.next().cast<std::string>();
  const Shape shape = read_shape(in);
  const Recipe recipe = read_recipe(in).value();  // NOLINT(bugprone-unchecked-optional-access): it throws
  plan::validate_shape({argument}, recipe.encoding.format, recipe.encoding.layout, shape, recipe.encoding.storage);
  recipe.given_scale(in.call, shape);
  return {};
}

/// (x, a HeldView to fill, counts, a recipe, then what read_input takes)
ffi::Any quantize(Reader& in) {
  Array values = in.array({"x"});
  const ffi::AnyView held = in.next();
  const ffi::AnyView counts = in.next();
  const Recipe recipe = read_recipe(in).value();  // NOLINT(bugprone-unchecked-optional-access): it throws
  const InputOptions input = read_input(in, values);
  const DenseView x = read_only(dense(values));
  const QuantizedOutput out = recipe.output(in.call, held);
  if (out.shape != x.shape) refuse("out has shape ", out.shape, "; expected ", x.shape);
  const QuantizeOptions options{recipe.rule, recipe.mode.value_or(GlobalScaleMode::tensor),
                                recipe.given_scale(in.call, x.shape), in.call.counts(counts, x.shape), input};
  const std::size_t workspace = out.global_scale.data == nullptr ? 0 : quantize_workspace(x.shape, options);
  blockscale::quantize(x, out, in.call.context(workspace), options);
  return {};
}

/// (HeldView, out)
ffi::Any dequantize(Reader& in) {
  const QuantizedView& q = in.held_view({"q"});
  const DenseOutput out = dense(in.array({"out"}));
  blockscale::dequantize(q, out, in.call.context());
  return {};
}

/// (HeldView, format)
ffi::Any check_conversion(Reader& in) {
  const QuantizedView& q = in.held_view({"q"});
  plan::validate_conversion(q, parse<Format>({"format"}, in.next()));
  return {};
}

/// (HeldView, then the data, scales and global scale to fill, and their tag). With no global scale, q's is left out.
ffi::Any convert(Reader& in) {
  QuantizedView q = in.held_view({"q"});
  const QuantizedOutput out = writable(in.qtensor({"out"}));
  if (out.global_scale.data == nullptr) q.global_scale = {};
  blockscale::convert(q, out, in.call.context(convert_workspace(q, out.format)));
  return {};
}

/// (HeldView) -> the size of its prepared buffer, and whether its global scale varies by row and by batch
ffi::Any prepared_size(Reader& in) {
  const QuantizedView& q = in.held_view({"q"});
  const auto [by_row, by_batch] = plan::axes_of(q.global_scale);
  return ffi::Array<ffi::Any>{static_cast<std::int64_t>(prepared_bytes(q, {in.call.device()})), by_row, by_batch};
}

/// (buffer, the weight's tag and shape, and whether its global scale varies by row and by batch) -> a HeldView
ffi::Any view_prepared(Reader& in) {
  static constexpr float kAnyScale = 1;
  const Array buffer = in.array({"the prepared buffer"});
  const Encoding encoding = in.encoding();
  QuantizedView q{encoding.format, read_shape(in)};
  q.storage = encoding.storage;
  q.global_scale.array = {&kAnyScale, in.next().cast<int>(), in.next().cast<int>()};
  const std::size_t size = prepared_bytes(q, {in.call.device()});
  expect_dtype(buffer, {kUint8});
  if (buffer.ndim != 1 || std::cmp_not_equal(buffer.size(), size) || buffer.strides[0] > 1) {
    refuse(buffer.name, " has shape ", buffer.shape_text(), "; expected ", size, " adjacent bytes");
  }
  const plan::PreparedLayout layout(q, in.call.device());
  const QuantizedView view = as_view(layout.in({static_cast<std::byte*>(buffer.data), size}));
  return ffi::ObjectRef(ffi::make_object<HeldView>(view, in.call.device()));
}

/// All that decides where the parts of a prepared weight lie.
std::string describe_weight(const QuantizedView& q) {
  const Strided<const float>& global = q.global_scale.array;
  const bool by_row = global.data != nullptr && global.row_stride != 0 && q.shape.rows > 1;
  const bool by_batch = global.data != nullptr && global.batch_stride != 0 && q.shape.batches > 1;
  return concat(
      name(q.format), " of shape ", q.shape,
      q.format == Format::fp8_block ? concat(" in blocks of ", sizes_of(q.format, q.storage).block_rows, "x128") : "",
      " with a global scale for ", by_row ? "each row" : "all rows", " of ", by_batch ? "each batch" : "all batches");
}

/// (HeldView, buffer, the buffer's HeldView)
ffi::Any prepare(Reader& in) {
  const QuantizedView& q = in.held_view({"q"});
  const Array buffer = in.array({"out"});
  const std::string held = describe_weight(in.held_view({"out"}));
  if (describe_weight(q) != held) refuse("q is ", describe_weight(q), "; expected what out holds: ", held);
  blockscale::prepare(q, std::span(static_cast<std::byte*>(buffer.data), buffer.size()), in.call.context());
  return {};
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the loader looks for this prefix
BLOCKSCALE_BIND(check_quantizable)
BLOCKSCALE_BIND(quantize)
BLOCKSCALE_BIND(dequantize)
BLOCKSCALE_BIND(check_conversion)
BLOCKSCALE_BIND(convert)
BLOCKSCALE_BIND(prepared_size)
BLOCKSCALE_BIND(view_prepared)
BLOCKSCALE_BIND(prepare)
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace blockscale::python
