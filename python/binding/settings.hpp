// Reads what all calls that multiply have: their settings, their output and their optional vectors.
#pragma once

#include "reader.hpp"

namespace blockscale::python {

/// What a call says apart from its arrays.
struct Settings {
  bool explain = false;
  std::optional<DType> out_dtype;
  GemmOptions options;
};

/// (whether only to explain, out_dtype, backend, tile rows, tile tokens, expected_m, batch_invariant), or None
inline Settings read_settings(Reader& in) {
  const ffi::AnyView explain = in.next();
  if (explain == nullptr) return {};
  const ffi::AnyView out_dtype = in.next();
  return {explain.cast<bool>(),
          out_dtype == nullptr ? std::nullopt : std::optional(parse<DType>({"out_dtype"}, out_dtype)),
          {parse_or_default<Backend>({"backend"}, in.next()),
           {in.next().cast<int>(), in.next().cast<int>()},
           in.next().cast<std::int64_t>(),
           in.next().cast<bool>()}};
}

inline std::optional<Array> optional_array(Reader& in, const Argument& argument) {
  const ffi::AnyView value = in.next();
  return value == nullptr ? std::nullopt : std::optional(in.call.array(argument, value));
}

inline DenseOutput output(const Array& array, const Settings& settings) {
  const DenseOutput out = dense(array);
  if (settings.out_dtype && *settings.out_dtype != out.dtype) {
    refuse_type(array.name, " has dtype ", name(out.dtype), "; expected ", name(*settings.out_dtype),
                ", the out_dtype");
  }
  return out;
}

inline VectorView optional_vector(const std::optional<Array>& array, std::int64_t length, std::int64_t batches) {
  return array ? vector_view(*array, length, batches) : VectorView{};
}

}  // namespace blockscale::python
