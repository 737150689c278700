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

}  // namespace blockscale::python
