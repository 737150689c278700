// Short vectors that a kernel reads an item at a time.
#pragma once

#include "format/dense.hpp"

namespace blockscale {

/// A value for each row, or each column, of one output.
struct Values {
  const void* data;  ///< If null, each is `constant`.
  std::int64_t stride;
  float constant;
  DType dtype;

  [[nodiscard]] BLOCKSCALE_INLINE float operator[](std::int64_t index) const {
    if (data == nullptr) return constant;
    return dtype == DType::float32 ? item<float>(index) : widen(item<std::uint16_t>(index));
  }

  /// The same for those that are always FP32.
  [[nodiscard]] BLOCKSCALE_INLINE float factor(std::int64_t index) const {
    return data == nullptr ? constant : item<float>(index);
  }

  template <class Stored>
  [[nodiscard]] BLOCKSCALE_INLINE Stored item(std::int64_t index) const {
    return static_cast<const Stored*>(data)[index * stride];
  }

  /// An item of a 16-bit type.
  [[nodiscard]] BLOCKSCALE_INLINE float widen(std::uint16_t bits) const {
    return dtype == DType::float16 ? Float16::widen(bits) : BFloat16::widen(bits);
  }

  void skip(std::int64_t count) {
    if (data != nullptr) data = static_cast<const std::byte*>(data) + count * stride * element_bytes(dtype);
  }
};

BLOCKSCALE_INLINE std::int64_t index_at(const IndexView& indices, std::int64_t row, std::int64_t col = 0) {
  const std::int64_t at = row * indices.stride + col;
  return indices.is_int64 ? static_cast<const std::int64_t*>(indices.data)[at]
                          : static_cast<const std::int32_t*>(indices.data)[at];
}

}  // namespace blockscale
