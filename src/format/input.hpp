// Unquantized values on their way in: where a row's spans lie, and the inverse rotary embedding.
#pragma once

#include "blockscale/quantize.hpp"
#include "format/divisor.hpp"
#include "format/item.hpp"
#include "format/matrix.hpp"
#include "format/run.hpp"
#include "format/values.hpp"

namespace blockscale {

/// A run's angles in a type: a cosine for each pair, and then a sine for each.
template <class Angle>
using AngleBits = std::array<std::array<typename Angle::Bits, kRunLength / 2>, 2>;

template <class Angle>
BLOCKSCALE_INLINE RunValues widen_angles(const AngleBits<Angle>& bits) {
  return widen_run<Angle>(bits_as<RunBits<Angle>>(bits));
}

BLOCKSCALE_INLINE RunValues rotated(RunValues x, const RunValues& angles) {
  for (int i = 0; i < kRunLength / 2; ++i) {
    const float cos = angles[i];
    const float sin = angles[kRunLength / 2 + i];
    const float even = x[2 * i] * cos + x[2 * i + 1] * sin;
    x[2 * i + 1] = x[2 * i + 1] * cos - x[2 * i] * sin;
    x[2 * i] = even;
  }
  return x;
}

/// InputOptions that have been checked. It serves every batch.
struct Input {
  static constexpr std::int32_t kWhole = 1 << 30;  ///< A span, or a head, that no row is longer than.

  std::int64_t span_stride = 0;
  std::int32_t span = kWhole;
  std::int32_t head_dim = kWhole;
  Divisor by_span = Divisor::of(kWhole);
  Divisor by_head = Divisor::of(kWhole);
  IndexView positions = {};
  DenseView cache = {};  ///< It has no columns if nothing is rotated.

  static Input of(const InputOptions& options) {
    Input input;
    if (options.span != 0 && options.span_stride != options.span) {
      input.span_stride = options.span_stride;
      input.by_span = Divisor::of(input.span = static_cast<std::int32_t>(options.span));
    }
    if (options.rope) {
      input.by_head = Divisor::of(input.head_dim = static_cast<std::int32_t>(options.rope->head_dim));
      input.positions = options.rope->positions;
      input.cache = options.rope->cache;
    }
    return input;
  }

  [[nodiscard]] BLOCKSCALE_INLINE bool is_plain() const { return span == kWhole && cache.shape.cols == 0; }

  /// Of a column from the start of its row, in elements.
  [[nodiscard]] BLOCKSCALE_INLINE std::int64_t offset(std::uint32_t col) const {
    return col + by_span.divide(col) * (span_stride - span);
  }

  /// A column's place among the rotated ones of its head. It is negative for the others.
  [[nodiscard]] BLOCKSCALE_INLINE int rotated_index(std::uint32_t col) const {
    return static_cast<int>(col - by_head.divide(col) * head_dim) - (head_dim - static_cast<int>(cache.shape.cols));
  }

  /// A row's cosines and then its sines. Null if its position is outside the cache.
  [[nodiscard]] BLOCKSCALE_INLINE const std::byte* angles_at(std::int64_t position) const {
    if (position < 0 || position >= cache.shape.rows) return nullptr;
    return static_cast<const std::byte*>(cache.data) + position * cache.row_stride * element_bytes(cache.dtype);
  }

  /// Rotates the run that starts at a column, if it is one of those.
  [[nodiscard]] BLOCKSCALE_INLINE RunValues rotate(RunValues x, std::int64_t row, int col) const {
    const int index = rotated_index(col);
    if (index < 0) return x;
    const std::byte* const angles = angles_at(index_at(positions, row));
    if (angles == nullptr) {
      x.fill(bits_as<float>(+kFloatNan));
      return x;
    }
    with_dtype(cache.dtype, [&]<class Angle>(Angle) {
      using Half = std::array<typename Angle::Bits, kRunLength / 2>;
      const auto* const first = reinterpret_cast<const Angle::Bits*>(angles) + index / 2;
      x = rotated(x, widen_angles<Angle>({load_item<Half>(first), load_item<Half>(first + cache.shape.cols / 2)}));
    });
    return x;
  }

  /// The run that starts at a column of an unquantized matrix.
  [[nodiscard]] BLOCKSCALE_INLINE RunValues read(const Matrix& x, std::int64_t row, int col) const {
    RunValues values;
    with_dtype(static_cast<DType>(static_cast<int>(x.kind) - static_cast<int>(Kind::float32)), [&]<class In>(In) {
      values = widen_run<In>(load_item<RunBits<In>>(x.code_at(row, 0) + offset(col) * (x.bits / 8)));
    });
    return rotate(values, row, col);
  }
};

/// Values that a product's own kernel quantizes to MXFP8, by a rule that has no global scale.
struct QuantizingInput {
  Input input;
  Rule rule;
};

}  // namespace blockscale
