// Quantizers, conversions and prepared weights.
#include <tvm/ffi/container/array.h>

#include "format/formats.hpp"
#include "plan/validate_quantize.hpp"
#include "reader.hpp"

namespace blockscale::python {
namespace {

template <class T>
Strided<T> writable(const Strided<const T>& rows) {
  return {const_cast<T*>(rows.data), rows.row_stride, rows.batch_stride};
}

QuantizedOutput writable(const QuantizedView& out) {
  return {out.format,           out.shape,        writable(out.codes),
          writable(out.scales), out.scale_layout, writable(out.global_scale.array),
          out.storage};
}

/// The last dimensions of a QTensor's data, and of its scales.
ffi::Any array_shapes(const Argument& argument, const Shape& shape, const Encoding& encoding) {
  using Sizes = ffi::Array<std::int64_t>;
  const auto& [format, layout, storage] = encoding;
  plan::validate_shape(argument, format, layout, shape, storage);
  const FormatSizes sizes = sizes_of(format, storage);
  return ffi::Array<Sizes>{Sizes{shape.rows, code_bytes(format, {1, shape.cols}, storage)},
                           layout == ScaleLayout::plain
                               ? Sizes{ceil_div(shape.rows, sizes.block_rows), ceil_div(shape.cols, sizes.block)}
                               : Sizes{scale_bytes(format, layout, shape, storage)}};
}

/// (x, tag) -> array_shapes
ffi::Any quantized_shapes(Reader& in) {
  const Shape shape = dense(in.array({"x"})).shape;
  return array_shapes({"x"}, shape, in.encoding());
}

/// (HeldView, tag) -> array_shapes
ffi::Any converted_shapes(Reader& in) {
  const QuantizedView& q = in.held_view({"q"});
  const Encoding encoding = in.encoding();
  plan::validate_conversion(q, encoding.format);
  return array_shapes({"q"}, q.shape, encoding);
}

/// (x, rule, mode, given scale, counts, then the data, scales and global scale to fill, and their tag)
ffi::Any quantize(Reader& in) {
  const DenseView x = read_only(dense(in.array({"x"})));
  QuantizeOptions options{parse_or_default<Rule>({"rule"}, in.next()),
                          parse<GlobalScaleMode>({"global_scale"}, in.next())};
  const bool inverse = options.global_scale == GlobalScaleMode::inverse;
  options.given = in.call.factor({inverse ? "inverse_global_scale" : "global_scale"}, in.next(), x.shape);
  options.counts = in.call.counts(in.next(), x.shape);
  const QuantizedOutput out = writable(in.qtensor({"out"}));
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

/// (HeldView, then the data and scales to fill, None, and their tag)
ffi::Any convert(Reader& in) {
  QuantizedView q = in.held_view({"q"});
  q.global_scale = {};  // the result shares it
  const QuantizedOutput out = writable(in.qtensor({"out"}));
  blockscale::convert(q, out, in.call.context(convert_workspace(q, out.format)));
  return {};
}

/// (HeldView) -> the size of its prepared buffer
ffi::Any prepared_bytes(Reader& in) {
  const QuantizedView& q = in.held_view({"q"});
  return static_cast<std::int64_t>(blockscale::prepared_bytes(q, {in.call.device()}));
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

/// (HeldView, buffer, and for a refill the buffer's HeldView) -> a HeldView of the buffer
ffi::Any prepare(Reader& in) {
  const QuantizedView& q = in.held_view({"q"});
  const Array buffer = in.array({"out"});
  if (!in.done()) {
    const std::string held = describe_weight(in.held_view({"out"}));
    if (describe_weight(q) != held) refuse("q is ", describe_weight(q), "; expected what out holds: ", held);
  }
  const std::span bytes(static_cast<std::byte*>(buffer.data), buffer.size());
  return ffi::ObjectRef(ffi::make_object<HeldView>(blockscale::prepare(q, bytes, in.call.context()), in.call.device()));
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the loader looks for this prefix
BLOCKSCALE_BIND(quantized_shapes)
BLOCKSCALE_BIND(converted_shapes)
BLOCKSCALE_BIND(quantize)
BLOCKSCALE_BIND(dequantize)
BLOCKSCALE_BIND(convert)
BLOCKSCALE_BIND(prepared_bytes)
BLOCKSCALE_BIND(prepare)
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace blockscale::python
