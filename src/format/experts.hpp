// A product whose rows are shared among experts by numbers that only the device can read.
#pragma once

#include "format/product.hpp"

namespace blockscale {

/// A run of an operand's rows.
struct Rows {
  int first;
  int count;
};

/// The bytes from one expert's part of an operand to the next one's.
struct MatrixSteps {
  std::int64_t codes;
  std::int64_t scales;
};

struct EpilogueSteps {
  std::int64_t out;
  std::int64_t alpha;
  std::int64_t a_scale;
  std::int64_t b_scale;
  std::int64_t bias;
  std::int64_t row_scale;
  std::int64_t out_scales;
  std::int64_t given;
  std::int64_t stored;
};

template <class T>
BLOCKSCALE_INLINE void advance_bytes(T*& pointer, std::int64_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
  pointer = reinterpret_cast<T*>(reinterpret_cast<Byte*>(pointer) + bytes);
}

/// It goes with the product of expert 0 and all rows of its a. A step is 0 for whatever is shared or absent.
struct Experts {
  const std::int32_t* sizes;  ///< Each expert's count if `masked`, or else its end.
  /// Null, or for each row of the product, the row of the given 16-bit a that it is. Not with `masked`.
  const std::int32_t* sources;
  std::int32_t count;
  bool masked;  ///< Each expert has an a and an output of its own.
  MatrixSteps a;
  MatrixSteps b;
  EpilogueSteps epilogue;

  /// What stands for a product that has no experts.
  static constexpr Experts none() { return {nullptr, nullptr, 1, false, {}, {}, {}}; }

  [[nodiscard]] BLOCKSCALE_INLINE int source_of(int row) const { return sources == nullptr ? row : sources[row]; }

  /// An expert's own, within the `rows` of a.
  [[nodiscard]] BLOCKSCALE_INLINE Rows rows_of(int expert, int rows) const {
    const int end = std::min(std::max(sizes[expert], 0), rows);
    const int first = masked || expert == 0 ? 0 : std::min(std::max(sizes[expert - 1], 0), end);
    return {first, end - first};
  }
};

BLOCKSCALE_INLINE Matrix part_of(Matrix x, const MatrixSteps& steps, int expert) {
  advance_bytes(x.codes, expert * steps.codes);
  advance_bytes(x.scales, expert * steps.scales);
  return x;
}

BLOCKSCALE_INLINE Epilogue part_of(Epilogue epilogue, const EpilogueSteps& steps, int expert) {
  advance_bytes(epilogue.out, expert * steps.out);
  advance_bytes(epilogue.alpha.data, expert * steps.alpha);
  advance_bytes(epilogue.a_scale.data, expert * steps.a_scale);
  advance_bytes(epilogue.b_scale.data, expert * steps.b_scale);
  advance_bytes(epilogue.bias.data, expert * steps.bias);
  advance_bytes(epilogue.row_scale.data, expert * steps.row_scale);
  advance_bytes(epilogue.requantizer.scales, expert * steps.out_scales);
  advance_bytes(epilogue.requantizer.given.data, expert * steps.given);
  advance_bytes(epilogue.requantizer.stored, expert * steps.stored);
  return epilogue;
}

/// An expert's product. It still has all rows of a, of which only `rows_of` are to be computed.
BLOCKSCALE_INLINE Product part_of(const Product& product, const Experts& experts, int expert) {
  return {part_of(product.a, experts.a, expert), part_of(product.b, experts.b, expert),
          part_of(product.epilogue, experts.epilogue, expert)};
}

struct RoutedProduct {
  Product product;
  Experts experts;
  /// On a GPU: the sizes were complete before the kernel ahead of the product's let that one start.
  bool sizes_are_early = false;
};

}  // namespace blockscale
