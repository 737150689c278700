// The C interface: it converts structs, and turns exceptions into a status.
#include <vector>

#include "blockscale/blockscale.h"
#include "blockscale/blockscale.hpp"
#include "plan/refuse.hpp"

namespace blockscale {
namespace {

static_assert(BS_NVFP4 == static_cast<int>(Format::nvfp4) &&
              BS_INTERLEAVED == static_cast<int>(ScaleLayout::interleaved) &&
              BS_BFLOAT16 == static_cast<int>(DType::bfloat16) && BS_BACKEND_SM90 == static_cast<int>(Backend::sm90) &&
              BS_RULE_MODELOPT == static_cast<int>(Rule::modelopt) &&
              BS_SCALE_INVERSE == static_cast<int>(GlobalScaleMode::inverse) && BS_CPU == kCpu);

thread_local std::string last_error;

template <class Call>
bs_status guarded(Call call) {
  try {
    call();
    return BS_OK;
  } catch (const InvalidArgument& error) {
    last_error = error.what();
    return BS_INVALID_ARGUMENT;
  } catch (const std::exception& error) {
    last_error = error.what();
    return BS_RUNTIME_ERROR;
  }
}

template <class T>
T& required(T* pointer, const char* argument) {
  if (pointer == nullptr) refuse(argument, " is null; expected a pointer");
  return *pointer;
}

template <class T>
Strided<T> rows(const bs_strided& from) {
  return {static_cast<T*>(from.data), from.row_stride, from.batch_stride};
}

Shape convert(const bs_shape& from) { return {from.rows, from.cols, from.batches}; }

Factor convert(const bs_factor& from) {
  if (from.has_value == 0 && from.value != 0)
    refuse("a factor has value ", from.value, "; expected has_value to be set");
  return {from.has_value != 0 ? from.value : 1.0F, rows<const float>(from.array)};
}

template <class Void>
BasicDenseView<Void> dense(const bs_dense& from) {
  return {from.elements.data, static_cast<DType>(from.dtype), convert(from.shape), from.elements.row_stride,
          from.elements.batch_stride};
}

template <class Byte, class GlobalScale>
BasicQuantizedView<Byte, GlobalScale> quantized(const bs_quantized& from, const GlobalScale& global_scale) {
  return {static_cast<Format>(from.format),
          convert(from.shape),
          rows<Byte>(from.codes),
          rows<Byte>(from.scales),
          static_cast<ScaleLayout>(from.scale_layout),
          global_scale};
}

QuantizedView convert(const bs_quantized& from) {
  return quantized<const std::uint8_t>(from, convert(from.global_scale));
}

std::vector<Group> convert(const bs_group* from, std::size_t count) {
  std::vector<Group> groups;
  groups.reserve(count);
  for (const bs_group& group : std::span(count == 0 ? from : &required(from, "groups"), count)) {
    groups.push_back({convert(group.a), convert(group.b), dense<void>(group.out), convert(group.alpha)});
  }
  return groups;
}

Context convert(const bs_context* from) {
  if (from == nullptr) return {};
  return {from->device, from->stream, {static_cast<std::byte*>(from->workspace), from->workspace_bytes}};
}

GemmOptions convert(const bs_gemm_options* from) {
  return from == nullptr ? GemmOptions{} : GemmOptions{static_cast<Backend>(from->backend)};
}

QuantizeOptions convert(const bs_quantize_options* from) {
  if (from == nullptr) return {};
  return {static_cast<Rule>(from->rule), static_cast<GlobalScaleMode>(from->global_scale), convert(from->given),
          from->counts};
}

}  // namespace
}  // namespace blockscale

using namespace blockscale;

bs_status bs_grouped_gemm(const bs_group* groups, size_t count, const bs_context* context,
                          const bs_gemm_options* options) {
  return guarded([&] { grouped_gemm(convert(groups, count), convert(context), convert(options)); });
}

bs_status bs_grouped_gemm_workspace(const bs_group* groups, size_t count, const bs_context* context,
                                    const bs_gemm_options* options, size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") = grouped_gemm_workspace(convert(groups, count), convert(context), convert(options));
  });
}

bs_status bs_quantize(const bs_dense* x, const bs_quantized* out, const bs_context* context,
                      const bs_quantize_options* options) {
  return guarded([&] {
    const bs_quantized& to = required(out, "out");
    quantize(dense<const void>(required(x, "x")), quantized<std::uint8_t>(to, rows<float>(to.global_scale.array)),
             convert(context), convert(options));
  });
}

bs_status bs_quantize_workspace(bs_shape shape, const bs_quantize_options* options, size_t* bytes) {
  return guarded([&] { required(bytes, "bytes") = quantize_workspace(convert(shape), convert(options)); });
}

bs_status bs_dequantize(const bs_quantized* q, const bs_dense* out, const bs_context* context) {
  return guarded([&] { dequantize(convert(required(q, "q")), dense<void>(required(out, "out")), convert(context)); });
}

bs_status bs_scale_bytes(int32_t format, int32_t scale_layout, bs_shape shape, int64_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") =
        scale_bytes(static_cast<Format>(format), static_cast<ScaleLayout>(scale_layout), convert(shape));
  });
}

bs_status bs_init(int32_t device) {
  return guarded([&] { init(device); });
}

const char* bs_version() { return version().data(); }  // NOLINT(bugprone-suspicious-stringview-data-usage): a literal

const char* bs_last_error() { return last_error.c_str(); }
