// Conversions between dense and quantized matrices.
#include <tvm/ffi/container/array.h>

#include "plan/validate.hpp"
#include "reader.hpp"

namespace blockscale::python {
namespace {

template <class T>
Strided<T> writable(const Strided<const T>& rows) {
  return {const_cast<T*>(rows.data), rows.row_stride, rows.batch_stride};
}

/// (x, tag) -> the bytes of a row's codes, of a row's plain scales, and of a batch's scales
ffi::Any quantized_sizes(Reader& in) {
  const Shape shape = dense(in.array({"x"})).shape;
  const auto [format, layout, storage] = in.encoding();
  plan::validate_shape({"x"}, format, layout, shape, storage);
  const Shape row{1, shape.cols};
  return ffi::Array<std::int64_t>{code_bytes(format, row, storage),
                                  scale_bytes(format, ScaleLayout::plain, row, storage),
                                  scale_bytes(format, layout, shape, storage)};
}

/// (x, rule, mode, given scale, counts, then the data, scales and global scale to fill, and their tag)
ffi::Any quantize(Reader& in) {
  const DenseView x = read_only(dense(in.array({"x"})));
  QuantizeOptions options{parse_or_default<Rule>({"rule"}, in.next()),
                          parse<GlobalScaleMode>({"global_scale"}, in.next())};
  const bool inverse = options.global_scale == GlobalScaleMode::inverse;
  options.given = in.call.factor({inverse ? "inverse_global_scale" : "global_scale"}, in.next(), x.shape);
  options.counts = in.call.counts(in.next(), x.shape);
  const QuantizedView out = in.qtensor({"out"});
  blockscale::quantize(x,
                       {out.format, out.shape, writable(out.codes), writable(out.scales), out.scale_layout,
                        writable(out.global_scale.array), out.storage},
                       in.call.context(quantize_workspace(x.shape, options)), options);
  return {};
}

/// (HeldView, out)
ffi::Any dequantize(Reader& in) {
  const QuantizedView& q = in.held_view({"q"});
  const DenseOutput out = dense(in.array({"out"}));
  blockscale::dequantize(q, out, in.call.context());
  return {};
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the loader looks for this prefix
BLOCKSCALE_BIND(quantized_sizes)
BLOCKSCALE_BIND(quantize)
BLOCKSCALE_BIND(dequantize)
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace blockscale::python
