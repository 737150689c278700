// Sizes, views of gapless buffers, and names.
#include "blockscale/moe.hpp"
#include "format/matrix.hpp"
#include "plan/validate.hpp"

namespace blockscale {
namespace {

template <class Enum>
std::string_view pick(Enum value, std::initializer_list<std::string_view> names) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names.begin()[index] : std::string_view();
}

template <class Byte, class GlobalScale>
BasicQuantizedView<Byte, GlobalScale> gapless(Format format, const Shape& shape, std::span<Byte> codes,
                                              std::span<Byte> scales, ScaleLayout layout, const GlobalScale& global,
                                              const Storage& storage) {
  const auto batch_stride = [&](const char* argument, std::span<Byte> buffer, std::int64_t bytes) {
    if (std::ssize(buffer) != bytes * shape.batches) {
      refuse(argument, " has ", buffer.size(), " bytes; expected ", bytes * shape.batches, " for shape ", shape);
    }
    return bytes;
  };
  const Shape row{1, shape.cols};
  return {format,
          shape,
          {codes.data(), storage.codes == CodeLayout::prepared ? 0 : code_bytes(format, row, storage),
           batch_stride("codes", codes, code_bytes(format, shape, storage))},
          {scales.empty() ? nullptr : scales.data(),
           layout == ScaleLayout::plain ? scale_bytes(format, layout, row, storage) : 0,
           batch_stride("scales", scales, scale_bytes(format, layout, shape, storage))},
          layout,
          global,
          storage};
}

template <class Void>
BasicDenseView<Void> gapless(Void* data, DType dtype, const Shape& shape) {
  plan::validate_extent({"the matrix"}, shape);
  return {data, dtype, shape, shape.cols, shape.rows * shape.cols};
}

template <class T>
Strided<const T> read_only(const Strided<T>& rows) {
  return {rows.data, rows.row_stride, rows.batch_stride};
}

}  // namespace

std::int64_t code_bytes(Format format, const Shape& shape, const Storage& storage) {
  plan::validate_shape({"the matrix"}, format, ScaleLayout::plain, shape, storage);
  const int bits = sizes_of(format, storage).bits;
  if (storage.codes != CodeLayout::prepared) return shape.rows * (shape.cols * bits / 8);
  return round_up(shape.rows, Tiled::kRows) * (round_up(shape.cols, Tiled::kCols) * bits / 8);
}

std::int64_t scale_bytes(Format format, ScaleLayout layout, const Shape& shape, const Storage& storage) {
  plan::validate_shape({"the matrix"}, format, layout, shape, storage);
  const FormatSizes sizes = sizes_of(format, storage);
  const ScaleExtent extent =
      scale_extent(layout, ceil_div(shape.rows, sizes.block_rows), ceil_div(shape.cols, sizes.block));
  return extent.rows * extent.blocks * sizes.scale_bytes;
}

DenseView dense_view(const void* data, DType dtype, const Shape& shape) { return gapless(data, dtype, shape); }

DenseOutput dense_output(void* data, DType dtype, const Shape& shape) { return gapless(data, dtype, shape); }

QuantizedView quantized_view(Format format, const Shape& shape, std::span<const std::uint8_t> codes,
                             std::span<const std::uint8_t> scales, ScaleLayout layout, const Factor& global_scale,
                             const Storage& storage) {
  return gapless(format, shape, codes, scales, layout, global_scale, storage);
}

QuantizedOutput quantized_output(Format format, const Shape& shape, std::span<std::uint8_t> codes,
                                 std::span<std::uint8_t> scales, ScaleLayout layout, const Strided<float>& global_scale,
                                 const Storage& storage) {
  return gapless(format, shape, codes, scales, layout, global_scale, storage);
}

QuantizedView as_view(const QuantizedOutput& written) {
  return {written.format,           written.shape,
          read_only(written.codes), read_only(written.scales),
          written.scale_layout,     {1.0F, read_only(written.global_scale)},
          written.storage};
}

std::string_view name(Format format) {
  return pick(format, {"nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8", "fp8", "fp8_block"});
}

std::string_view name(CodeLayout layout) { return pick(layout, {"packed", "bytes", "prepared"}); }

std::string_view name(ScaleLayout layout) { return pick(layout, {"plain", "interleaved"}); }

std::string_view name(DType dtype) { return pick(dtype, {"float32", "float16", "bfloat16"}); }

std::string_view name(Backend backend) {
  return pick(backend, {"auto", "reference", "cpu", "sm90", "sm80", "sm100", "sm120"});
}

std::string_view name(Rule rule) {
  return pick(rule, {"auto", "b12x", "torchao", "modelopt", "ceil", "floor", "rows", "moe", "global", "pow2"});
}

std::string_view name(GlobalScaleMode mode) { return pick(mode, {"tensor", "row", "given", "inverse"}); }

std::string_view name(Activation activation) { return pick(activation, {"swiglu", "gpt_oss"}); }

}  // namespace blockscale
