// What the files of the C interface share: they convert structs, and turn exceptions into a status.
#pragma once

#include "blockscale/blockscale.h"
#include "blockscale/blockscale.hpp"
#include "plan/refuse.hpp"

namespace blockscale::c_api {

inline thread_local std::string last_error;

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

inline Shape convert(const bs_shape& from) { return {from.rows, from.cols, from.batches}; }

inline Storage convert(const bs_storage& from) { return {static_cast<CodeLayout>(from.codes), from.block_rows}; }

inline Factor convert(const bs_factor& from) {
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
          global_scale,
          convert(from.storage)};
}

inline QuantizedView convert(const bs_quantized& from) {
  return quantized<const std::uint8_t>(from, convert(from.global_scale));
}

inline QuantizedOutput output_of(const bs_quantized& to) {
  return quantized<std::uint8_t>(to, rows<float>(to.global_scale.array));
}

inline IndexView convert(const bs_indices& from) { return {from.data, from.is_int64 != 0, from.stride}; }

inline InputOptions convert(const bs_input_options& from) {
  InputOptions input{from.span, from.span_stride};
  if (const bs_inverse_rope* rope = from.rope) {
    input.rope = {convert(rope->positions), dense<const void>(rope->cache), rope->head_dim};
  }
  return input;
}

inline Context convert(const bs_context* from) {
  if (from == nullptr) return {};
  return {from->device, from->stream, {static_cast<std::byte*>(from->workspace), from->workspace_bytes}};
}

VectorView vector_of(const bs_vector& from);
Group group_of(const bs_group& from);
GemmOptions options_of(const bs_gemm_options* from);

}  // namespace blockscale::c_api
