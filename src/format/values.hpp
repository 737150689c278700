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

  [[nodiscard]] BLOCKSCALE_INLINE float operator[](std::int64_t index) const { return widen(bits(index)); }

  /// A value as it is stored. A kernel may load it long before it widens it.
  [[nodiscard]] BLOCKSCALE_INLINE std::uint32_t bits(std::int64_t index) const {
    if (data == nullptr) return bits_as<std::uint32_t>(constant);
    if (dtype == DType::float32) return bits_as<std::uint32_t>(static_cast<const float*>(data)[index * stride]);
    return static_cast<const std::uint16_t*>(data)[index * stride];
  }

  /// With no data the type is FP32.
  [[nodiscard]] BLOCKSCALE_INLINE float widen(std::uint32_t stored) const {
    if (dtype == DType::float32) return bits_as<float>(stored);
    const auto half = static_cast<std::uint16_t>(stored);
    return dtype == DType::float16 ? Float16::widen(half) : BFloat16::widen(half);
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
