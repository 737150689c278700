// One operand of one product, in any format or none, as every kernel is given it.
#pragma once

#include "format/dense.hpp"
#include "format/formats.hpp"
#include "format/scale_layout.hpp"

namespace blockscale {

/// CodeLayout::prepared is a row-major grid of tiles, each 128 packed rows of 128 codes, padded with zeros.
struct Tiled {
  static constexpr int kRows = 128;
  static constexpr int kCols = 128;

  /// Of the byte in which a code starts, in a matrix of `cols` columns.
  BLOCKSCALE_INLINE static constexpr std::int64_t offset(std::int64_t row, std::int64_t col, std::int64_t cols,
                                                         int bits) {
    const std::int64_t tile = row / kRows * ceil_div(cols, kCols) + col / kCols;
    return (tile * kRows + row % kRows) * (kCols / 8) * bits + col % kCols * bits / 8;
  }
};

/// The formats, and then the unquantized types, each in its own enumeration's order.
enum class Kind : std::uint8_t {
  nvfp4,
  mxfp4,
  mxfp6_e2m3,
  mxfp6_e3m2,
  mxfp8,
  fp8,
  fp8_block,
  float32,
  float16,
  bfloat16
};

BLOCKSCALE_INLINE constexpr Kind kind_of(Format format) { return static_cast<Kind>(format); }

BLOCKSCALE_INLINE constexpr Kind kind_of(DType dtype) {
  return static_cast<Kind>(static_cast<int>(Kind::float32) + static_cast<int>(dtype));
}

BLOCKSCALE_INLINE constexpr bool is_mx(Kind kind) { return kind >= Kind::mxfp4 && kind <= Kind::mxfp8; }
BLOCKSCALE_INLINE constexpr bool is_fp8(Kind kind) { return kind == Kind::fp8 || kind == Kind::fp8_block; }
BLOCKSCALE_INLINE constexpr bool is_dense(Kind kind) { return kind >= Kind::float32; }

/// Its global scale is the epilogue's. Its functions read any element, slowly: kernels use them to find their rows.
struct Matrix {
  const std::uint8_t* codes;   ///< Or unquantized values.
  const std::uint8_t* scales;  ///< Null if the kind has none.
  std::int64_t code_stride;    ///< In bytes, like the next.
  std::int64_t scale_stride;
  std::int32_t rows;
  std::int32_t cols;
  Kind kind;
  std::uint8_t bits;  ///< That an element takes in memory.
  bool tiled;
  bool interleaved;
  bool shared_scales;  ///< 128 rows share each scale.

  /// The byte in which an element starts.
  [[nodiscard]] BLOCKSCALE_INLINE const std::uint8_t* code_at(std::int64_t row, std::int64_t col) const {
    // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): null only in a matrix that has no elements
    return codes + (tiled ? Tiled::offset(row, col, cols, bits) : row * code_stride + col * bits / 8);
  }

  /// For the kinds that have scales.
  [[nodiscard]] BLOCKSCALE_INLINE const std::uint8_t* scale_at(std::int64_t row, std::int64_t col) const {
    if (kind == Kind::fp8_block) {
      // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): null only in a matrix that has no elements
      return scales + (shared_scales ? row / 128 : row) * scale_stride + col / Fp8Block::kBlock * sizeof(float);
    }
    const int shift = kind == Kind::nvfp4 ? 4 : 5;
    return scales + scale_offset(interleaved ? ScaleLayout::interleaved : ScaleLayout::plain, scale_stride, row,
                                 col >> shift, cols >> shift);
  }

  /// The bits of a quantized element, and above them junk.
  [[nodiscard]] BLOCKSCALE_INLINE std::uint32_t code(std::int64_t row, std::int64_t col) const {
    const std::uint8_t* at = code_at(row, col);
    const auto shift = static_cast<int>(col * bits % 8);
    return (at[0] | (shift + bits > 8 ? at[1] * 256U : 0U)) >> shift;
  }

  [[nodiscard]] BLOCKSCALE_INLINE float element(std::int64_t row, std::int64_t col) const {
    if (kind == Kind::float32) return *reinterpret_cast<const float*>(code_at(row, col));
    if (is_dense(kind)) {
      const auto stored = *reinterpret_cast<const std::uint16_t*>(code_at(row, col));
      return kind == Kind::float16 ? Float16::widen(stored) : BFloat16::widen(stored);
    }
    const std::uint32_t stored = code(row, col);
    if (kind == Kind::mxfp6_e2m3) return E2M3::decode(stored);
    if (kind == Kind::mxfp6_e3m2) return E3M2::decode(stored);
    return bits == E2M1::kBits ? E2M1::decode(stored) : E4M3::decode(stored);
  }

  [[nodiscard]] BLOCKSCALE_INLINE float scale(std::int64_t row, std::int64_t col) const {
    if (kind == Kind::fp8 || is_dense(kind)) return 1.0F;
    const std::uint8_t* at = scale_at(row, col);
    if (kind == Kind::fp8_block) return *reinterpret_cast<const float*>(at);
    return kind == Kind::nvfp4 ? E4M3::decode(*at) : E8M0::decode(*at);
  }

  /// Exact. In FP32 an MX element can overflow, and one of fp8_block is rounded.
  [[nodiscard]] BLOCKSCALE_INLINE double value(std::int64_t row, std::int64_t col) const {
    return static_cast<double>(element(row, col)) * static_cast<double>(scale(row, col));
  }
};

template <class Byte, class GlobalScale>
BLOCKSCALE_INLINE Matrix matrix_of(const BasicQuantizedView<Byte, GlobalScale>& q, std::int64_t batch) {
  const FormatSizes sizes = sizes_of(q.format, q.storage);
  const bool filled = q.shape.rows != 0 && q.shape.cols != 0;
  return {filled ? row_of(q.codes, 0, batch) : nullptr,
          filled && sizes.scale_bytes != 0 ? row_of(q.scales, 0, batch) : nullptr,
          q.codes.row_stride,
          q.scales.row_stride,
          static_cast<std::int32_t>(q.shape.rows),
          static_cast<std::int32_t>(q.shape.cols),
          kind_of(q.format),
          static_cast<std::uint8_t>(sizes.bits),
          q.storage.codes == CodeLayout::prepared,
          q.scale_layout == ScaleLayout::interleaved,
          sizes.block_rows != 1};
}

BLOCKSCALE_INLINE Matrix matrix_of(const DenseView& x, std::int64_t batch) {
  const int bytes = element_bytes(x.dtype);
  const auto* const data = static_cast<const std::uint8_t*>(x.data);
  return {data == nullptr ? nullptr : data + batch * x.batch_stride * bytes,
          nullptr,
          x.row_stride * bytes,
          0,
          static_cast<std::int32_t>(x.shape.rows),
          static_cast<std::int32_t>(x.shape.cols),
          kind_of(x.dtype),
          static_cast<std::uint8_t>(8 * bytes),
          false,
          false,
          false};
}

}  // namespace blockscale
