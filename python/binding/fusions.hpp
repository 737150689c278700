// Reads how a call's unquantized input lies, and how its operand or its result is quantized.
#pragma once

#include "reader.hpp"

namespace blockscale::python {

/// (spans, positions, cos_sin_cache, head_dim). With spans, the last two dimensions of `x` become one.
InputOptions read_input(Reader& in, Array& x);

/// A Quant.
struct Recipe {
  Encoding encoding;
  Rule rule;
  std::optional<GlobalScaleMode> mode;
  ffi::AnyView given;

  /// For matrices of shape `of`.
  Factor given_scale(Call& call, const Shape& of) const;

  Quantization quantization(Call& call, const Shape& of) const;

  /// A HeldView that is to be filled. Refuses one that is not stored as the recipe says.
  QuantizedOutput output(Call& call, ffi::AnyView out) const;
};

/// (tag, rule, mode, given scale), or None
std::optional<Recipe> read_recipe(Reader& in);

struct Fusions {
  std::optional<Recipe> quantize_a;
  std::optional<Recipe> out_format;
  bool side_by_side = false;
  InputOptions input;

  /// For a product whose result has `shape`, if there is an out_format.
  QuantizedResult result(Call& call, ffi::AnyView out, const Shape& shape) const;
};

/// (the two recipes, side_by_side, then what read_input takes), or nothing. `a` is empty if it is quantized.
Fusions read_fusions(Reader& in, std::optional<Array>& a);

}  // namespace blockscale::python
