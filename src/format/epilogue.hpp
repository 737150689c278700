// From a finished sum to an element of the output. Every back end uses this, so equal sums give equal bits.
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
    if (dtype == DType::float32) return static_cast<const float*>(data)[index * stride];
    const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[index * stride];
    return dtype == DType::float16 ? Float16::widen(bits) : BFloat16::widen(bits);
  }
};

/// What a column of the output shares.
struct ColumnTerms {
  float factor;
  float bias;
};

/// What a row shares.
struct RowTerms {
  float factor;
  float scale;
};

struct Epilogue {
  void* out;
  std::int64_t stride;  ///< In elements.
  DType dtype;
  Values alpha;
  Values a_scale;
  Values b_scale;
  Values bias;  ///< -0 if there is none, which changes no sum.
  Values row_scale;

  [[nodiscard]] BLOCKSCALE_INLINE ColumnTerms column(std::int64_t n) const { return {alpha[0] * b_scale[n], bias[n]}; }
  [[nodiscard]] BLOCKSCALE_INLINE RowTerms row(std::int64_t m) const { return {a_scale[m], row_scale[m]}; }

  /// The result before its first rounding.
  BLOCKSCALE_INLINE static float scaled(float sum, const ColumnTerms& column, float row_factor) {
    return sum * (column.factor * row_factor) + column.bias;
  }

  template <class Out>
  [[nodiscard]] BLOCKSCALE_INLINE Out::Bits finish(float sum, const ColumnTerms& column, const RowTerms& row) const {
    const auto rounded = Out::narrow(scaled(sum, column, row.factor));
    return row_scale.data == nullptr ? rounded : Out::narrow(Out::widen(rounded) * row.scale);
  }

  BLOCKSCALE_INLINE void store(std::int64_t m, std::int64_t n, float sum, const ColumnTerms& column,
                               const RowTerms& row) const {
    with_dtype(dtype,
               [&]<class Out>(Out) { static_cast<Out::Bits*>(out)[m * stride + n] = finish<Out>(sum, column, row); });
  }

  BLOCKSCALE_INLINE void store(std::int64_t m, std::int64_t n, float sum) const { store(m, n, sum, column(n), row(m)); }
};

}  // namespace blockscale
