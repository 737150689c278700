// Reads the arrays of a quantized matrix.
#pragma once

#include "arguments.hpp"

namespace blockscale::python {

/// How a QTensor's arrays are to be read. Python holds it as one number, the tag, which spares each call parsing names.
struct Encoding {
  Format format;
  ScaleLayout layout;
  Storage storage = {};

  static Encoding from_tag(int tag);
  [[nodiscard]] int tag() const;
};

/// `scales` is None for fp8. The view's global scale is left at 1.
QuantizedView quantized(Call& call, const Array& data, const Argument& scales_name, ffi::AnyView scales,
                        const Encoding& encoding);

template <class T>
Strided<T> writable(const Strided<const T>& rows) {
  return {const_cast<T*>(rows.data), rows.row_stride, rows.batch_stride};
}

inline QuantizedOutput writable(const QuantizedView& out) {
  return {out.format,           out.shape,        writable(out.codes),
          writable(out.scales), out.scale_layout, writable(out.global_scale.array),
          out.storage};
}

}  // namespace blockscale::python
