// From a finished sum to an element of the output. Every back end uses this, so equal sums give equal bits.
#pragma once

#include "format/gate.hpp"
#include "format/requantizer.hpp"

namespace blockscale {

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

/// What becomes of the rounded results.
enum class Ending : std::uint8_t {
  plain,      ///< Each is stored.
  gated,      ///< Each pair of columns gives one of the output.
  quantized,  ///< They are BF16, and the output is their codes.
};

/// No member has a default, which every launch would write for all the groups that its argument has room for.
struct Epilogue {
  void* out;
  std::int64_t stride;  ///< In elements, or for codes in bytes.
  DType dtype;
  Values alpha;
  Values a_scale;
  Values b_scale;
  Values bias;  ///< -0 if there is none, which changes no sum.
  Values row_scale;
  Ending ending;
  Gate gate;
  Requantizer requantizer;

  [[nodiscard]] BLOCKSCALE_INLINE ColumnTerms column(std::int64_t n) const {
    return {alpha.factor(0) * b_scale.factor(gate.row_of_b(n)), bias[gate.row_of_b(n)]};
  }
  [[nodiscard]] BLOCKSCALE_INLINE RowTerms row(std::int64_t m) const { return {a_scale.factor(m), row_scale[m]}; }

  /// Leaves out the first rows, a multiple of 128 if the output has interleaved scales.
  void skip_rows(std::int64_t rows) {
    out = static_cast<std::byte*>(out) + rows * stride * (ending == Ending::quantized ? 1 : element_bytes(dtype));
    a_scale.skip(rows);
    row_scale.skip(rows);
    if (ending == Ending::quantized) requantizer.skip_rows(rows);
  }

  /// The result before its first rounding.
  BLOCKSCALE_INLINE static float scaled(float sum, const ColumnTerms& column, float row_factor) {
    return sum * (column.factor * row_factor) + column.bias;
  }

  template <class Out>
  [[nodiscard]] BLOCKSCALE_INLINE Out::Bits finish(float sum, const ColumnTerms& column, const RowTerms& row) const {
    const auto rounded = Out::narrow(scaled(sum, column, row.factor));
    return row_scale.data == nullptr ? rounded : Out::narrow(Out::widen(rounded) * row.scale);
  }

  /// For the plain ending, like the next.
  BLOCKSCALE_INLINE void store(std::int64_t m, std::int64_t n, float sum, const ColumnTerms& column,
                               const RowTerms& row) const {
    with_dtype(dtype,
               [&]<class Out>(Out) { static_cast<Out::Bits*>(out)[m * stride + n] = finish<Out>(sum, column, row); });
  }

  BLOCKSCALE_INLINE void store(std::int64_t m, std::int64_t n, float sum) const { store(m, n, sum, column(n), row(m)); }
};

}  // namespace blockscale
