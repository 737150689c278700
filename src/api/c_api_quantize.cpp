// The C interface of the quantizers, the conversions and prepare.
#include "api/c_api.hpp"

using namespace blockscale;
using namespace blockscale::c_api;

namespace {

static_assert(BS_RULE_POW2 == static_cast<int>(Rule::pow2) &&
              BS_SCALE_INVERSE == static_cast<int>(GlobalScaleMode::inverse));

QuantizeOptions options_of(const bs_quantize_options* from) {
  if (from == nullptr) return {};
  return {static_cast<Rule>(from->rule), static_cast<GlobalScaleMode>(from->global_scale), convert(from->given),
          from->counts, convert(from->input)};
}

template <class T>
bs_strided strided_of(const Strided<const T>& from) {
  return {const_cast<T*>(from.data), from.row_stride, from.batch_stride};
}

bs_quantized struct_of(const QuantizedView& q) {
  return {static_cast<int32_t>(q.format),
          static_cast<int32_t>(q.scale_layout),
          {q.shape.rows, q.shape.cols, q.shape.batches},
          strided_of(q.codes),
          strided_of(q.scales),
          {strided_of(q.global_scale.array), q.global_scale.value, 1},
          {static_cast<int32_t>(q.storage.codes), q.storage.block_rows}};
}

}  // namespace

bs_status bs_quantize(const bs_dense* x, const bs_quantized* out, const bs_context* context,
                      const bs_quantize_options* options) {
  return guarded([&] {
    quantize(dense<const void>(required(x, "x")), output_of(required(out, "out")), convert(context),
             options_of(options));
  });
}

bs_status bs_quantize_workspace(bs_shape shape, const bs_quantize_options* options, size_t* bytes) {
  return guarded([&] { required(bytes, "bytes") = quantize_workspace(convert(shape), options_of(options)); });
}

bs_status bs_dequantize(const bs_quantized* q, const bs_dense* out, const bs_context* context) {
  return guarded([&] { dequantize(convert(required(q, "q")), dense<void>(required(out, "out")), convert(context)); });
}

bs_status bs_convert(const bs_quantized* q, const bs_quantized* out, const bs_context* context) {
  return guarded([&] { convert(convert(required(q, "q")), output_of(required(out, "out")), convert(context)); });
}

bs_status bs_convert_workspace(const bs_quantized* q, int32_t format, size_t* bytes) {
  return guarded(
      [&] { required(bytes, "bytes") = convert_workspace(convert(required(q, "q")), static_cast<Format>(format)); });
}

bs_status bs_prepare(const bs_quantized* q, void* buffer, size_t buffer_bytes, const bs_context* context,
                     bs_quantized* prepared) {
  return guarded([&] {
    bs_quantized& view = required(prepared, "prepared");
    view = struct_of(
        prepare(convert(required(q, "q")), {static_cast<std::byte*>(buffer), buffer_bytes}, convert(context)));
  });
}

bs_status bs_prepared_bytes(const bs_quantized* q, const bs_context* context, size_t* bytes) {
  return guarded([&] { required(bytes, "bytes") = prepared_bytes(convert(required(q, "q")), convert(context)); });
}
