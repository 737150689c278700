// The vocabulary of every call: formats, non-owning views of matrices, where a call runs, and errors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string_view>

#include "blockscale/export.h"

namespace blockscale {

/// A refused argument. It is thrown before anything is written, and its text names the argument.
/// Failures of the CUDA runtime are thrown as std::runtime_error.
class BLOCKSCALE_EXPORT InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

enum class Format : std::int32_t {
  nvfp4,       ///< E2M1 codes, two a byte; one E4M3 scale for each 16 along a row.
  mxfp4,       ///< E2M1 codes, two a byte; one E8M0 scale for each 32, as in all MX formats.
  mxfp6_e2m3,  ///< E2M3 codes, four in three bytes.
  mxfp6_e3m2,  ///< E3M2 codes, four in three bytes.
  mxfp8,       ///< E4M3 codes.
  fp8,         ///< E4M3 codes, with a global scale alone.
  fp8_block,   ///< E4M3 codes; one FP32 scale for each 128 along a row, shared by 1 or 128 rows.
};

enum class ScaleLayout : std::int32_t {
  plain,        ///< Row-major.
  interleaved,  ///< Tiles of 128 rows by 4 blocks, as Blackwell's instructions read them.
};

enum class CodeLayout : std::int32_t {
  packed,    ///< Row-major, with no bits between codes.
  bytes,     ///< For MXFP6: row-major, with a code in the low six bits of each byte.
  prepared,  ///< What `prepare` writes on a GPU. It may differ between releases.
};

/// The choices that some formats leave open.
struct Storage {
  CodeLayout codes = CodeLayout::packed;
  std::int32_t block_rows = 0;  ///< For fp8_block: the rows that share a scale, 1 or 128. Zero means 128.

  bool operator==(const Storage&) const = default;
};

enum class DType : std::int32_t { float32, float16, bfloat16 };

enum class Backend : std::int32_t {
  automatic,  ///< The fastest that runs on the call's device.
  reference,  ///< Plain loops on the CPU.
  cpu,
  sm90,   ///< Hopper GPUs.
  sm80,   ///< Any GPU from Ampere on.
  sm100,  ///< Blackwell GPUs for data centres.
  sm120,  ///< The other Blackwell GPUs.
};

/// `batches` matrices of `rows` by `cols` elements. Blocks of scales run along a row.
struct Shape {
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t batches = 1;

  bool operator==(const Shape&) const = default;
};

/// Rows in memory. Strides count items of T, and the items of one row are adjacent.
template <class T>
struct Strided {
  T* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t batch_stride = 0;
};

/// An FP32 multiplier: `value` if `array.data` is null, or else read from the device when the call runs.
/// A stride of 0 shares one item among all rows, or all batches.
struct Factor {
  float value = 1.0F;
  Strided<const float> array = {};
};

/// Unquantized matrices. Strides count elements.
template <class Void>
struct BasicDenseView {
  Void* data = nullptr;
  DType dtype = DType::float32;
  Shape shape = {};
  std::int64_t row_stride = 0;
  std::int64_t batch_stride = 0;
};
using DenseView = BasicDenseView<const void>;
using DenseOutput = BasicDenseView<void>;

/// Integers on the device, such as positions or expert ids.
struct IndexView {
  const void* data = nullptr;
  bool is_int64 = false;    ///< Or else int32.
  std::int64_t stride = 1;  ///< From one row's to the next, in items.
};

/// Quantized matrices. An element stands for code * block scale * global scale.
template <class Byte, class GlobalScale>
struct BasicQuantizedView {
  Format format = Format::nvfp4;
  Shape shape = {};
  Strided<Byte> codes = {};
  /// Strides count bytes, for FP32 scales too. The interleaved layout has no row stride, and fp8 has no scales.
  Strided<Byte> scales = {};
  ScaleLayout scale_layout = ScaleLayout::plain;  ///< The FP8 formats have only `plain`.
  GlobalScale global_scale = {};
  Storage storage = {};
};
using QuantizedView = BasicQuantizedView<const std::uint8_t, Factor>;
using QuantizedOutput = BasicQuantizedView<std::uint8_t, Strided<float>>;

/// The device number of the CPU. CUDA devices count from 0.
inline constexpr int kCpu = -1;

/// Where a call runs. Every pointer of the call must be memory of this device.
struct Context {
  int device = kCpu;
  void* stream = nullptr;               ///< A cudaStream_t.
  std::span<std::byte> workspace = {};  ///< May hold junk. Concurrent calls need separate ones.
};

/// Bytes that one matrix of `shape` takes when its rows have no gaps.
BLOCKSCALE_EXPORT std::int64_t code_bytes(Format format, const Shape& shape, const Storage& storage = {});
BLOCKSCALE_EXPORT std::int64_t scale_bytes(Format format, ScaleLayout layout, const Shape& shape,
                                           const Storage& storage = {});

/// Views of buffers that have no gaps between rows or batches. The spans' sizes must be exact.
BLOCKSCALE_EXPORT DenseView dense_view(const void* data, DType dtype, const Shape& shape);
BLOCKSCALE_EXPORT DenseOutput dense_output(void* data, DType dtype, const Shape& shape);
BLOCKSCALE_EXPORT QuantizedView quantized_view(Format format, const Shape& shape, std::span<const std::uint8_t> codes,
                                               std::span<const std::uint8_t> scales,
                                               ScaleLayout layout = ScaleLayout::plain, const Factor& global_scale = {},
                                               const Storage& storage = {});
BLOCKSCALE_EXPORT QuantizedOutput quantized_output(Format format, const Shape& shape, std::span<std::uint8_t> codes,
                                                   std::span<std::uint8_t> scales, ScaleLayout layout,
                                                   const Strided<float>& global_scale, const Storage& storage = {});

/// What `quantize` wrote, as an operand.
BLOCKSCALE_EXPORT QuantizedView as_view(const QuantizedOutput& written);

/// The enumerator's name, or an empty string for a value outside the enumeration.
BLOCKSCALE_EXPORT std::string_view name(Format format);
BLOCKSCALE_EXPORT std::string_view name(ScaleLayout layout);
BLOCKSCALE_EXPORT std::string_view name(CodeLayout layout);
BLOCKSCALE_EXPORT std::string_view name(DType dtype);
BLOCKSCALE_EXPORT std::string_view name(Backend backend);

}  // namespace blockscale
