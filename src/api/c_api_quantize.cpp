// The C interface of the quantizers.
#include "api/c_api.hpp"

using namespace blockscale;
using namespace blockscale::c_api;

namespace {

static_assert(BS_RULE_MODELOPT == static_cast<int>(Rule::modelopt) &&
              BS_SCALE_INVERSE == static_cast<int>(GlobalScaleMode::inverse));

QuantizeOptions options_of(const bs_quantize_options* from) {
  if (from == nullptr) return {};
  return {static_cast<Rule>(from->rule), static_cast<GlobalScaleMode>(from->global_scale), convert(from->given),
          from->counts};
}

}  // namespace

bs_status bs_quantize(const bs_dense* x, const bs_quantized* out, const bs_context* context,
                      const bs_quantize_options* options) {
  return guarded([&] {
    const bs_quantized& to = required(out, "out");
    quantize(dense<const void>(required(x, "x")), quantized<std::uint8_t>(to, rows<float>(to.global_scale.array)),
             convert(context), options_of(options));
  });
}

bs_status bs_quantize_workspace(bs_shape shape, const bs_quantize_options* options, size_t* bytes) {
  return guarded([&] { required(bytes, "bytes") = quantize_workspace(convert(shape), options_of(options)); });
}

bs_status bs_dequantize(const bs_quantized* q, const bs_dense* out, const bs_context* context) {
  return guarded([&] { dequantize(convert(required(q, "q")), dense<void>(required(out, "out")), convert(context)); });
}
