#include "qtensor.hpp"

#include <tvm/ffi/container/array.h>

#include <bit>

#include "format/formats.hpp"
#include "format/scale_layout.hpp"
#include "plan/validate.hpp"
#include "reader.hpp"

namespace blockscale::python {
namespace {

constexpr DLDataType kPackedE2M1{kDLFloat4_e2m1fn, 4, 2};
constexpr DLDataType kE2M3{kDLFloat6_e2m3fn, 6, 1};
constexpr DLDataType kE3M2{kDLFloat6_e3m2fn, 6, 1};
constexpr DLDataType kE4M3{kDLFloat8_e4m3fn, 8, 1};
constexpr DLDataType kE8M0{kDLFloat8_e8m0fnu, 8, 1};

void expect_code_type(const Array& data, Format format, int bits) {
  if (bits == 6) {
    expect_dtype(data, {kUint8});
  } else if (is_mxfp6(format)) {
    expect_dtype(data, {kUint8, format == Format::mxfp6_e2m3 ? kE2M3 : kE3M2});
  } else {
    expect_dtype(data, {kUint8, bits == 4 ? kPackedE2M1 : kE4M3});
  }
}

void expect_scale_type(const Array& scales, Format format) {
  if (format == Format::fp8_block) {
    expect_dtype(scales, {kFloat32});
  } else {
    expect_dtype(scales, {kUint8, format == Format::nvfp4 ? kE4M3 : kE8M0});
  }
}

/// Whether the dimensions from `first` on lie in memory in order and without gaps.
bool is_contiguous(const Array& array, int first) {
  std::int64_t stride = 1;
  for (int d = array.ndim - 1; d >= first; stride *= array.shape[d--]) {
    if (array.shape[d] != 1 && array.strides[d] != stride) return false;
  }
  return true;
}

/// The batch stride of interleaved scales, given flat or as their 6-D view.
std::int64_t interleaved_batch_stride(const Array& scales, Format format, const Shape& shape) {
  const std::int64_t batch_bytes = scale_bytes(format, ScaleLayout::interleaved, shape);
  if (scales.size() != batch_bytes * shape.batches) {
    refuse(scales.name, " has ", scales.size(), " bytes; expected ", batch_bytes * shape.batches,
           " interleaved scales for shape ", shape);
  }
  if (scales.size() == 0) return 0;
  if (scales.ndim != 6) {
    if (scales.ndim > 1 && scales.shape[0] == shape.batches && is_contiguous(scales, 1)) return scales.strides[0];
    if (is_contiguous(scales, 0)) return batch_bytes;
    refuse(scales.name, " has strides ", scales.strides_text(),
           "; expected contiguous interleaved scales, or their 6-D view");
  }
  const std::int64_t atoms_across = ceil_div(shape.cols / sizes_of(format).block, Interleaved::kBlocks);
  const std::array<std::int64_t, 6> sizes{32,           4, ceil_div(shape.rows, Interleaved::kRows), 4, atoms_across,
                                          shape.batches};
  std::array<std::int64_t, 6> strides{
      16, 4, atoms_across * Interleaved::kAtomBytes, 1, Interleaved::kAtomBytes, scales.strides[5]};
  if (!std::equal(sizes.begin(), sizes.end(), scales.shape.begin())) {
    refuse(scales.name, " has shape ", scales.shape_text(), "; expected ", tuple_text(sizes));
  }
  for (int d = 0; d < 5; ++d) {
    if (sizes[d] == 1 || scales.strides[d] == strides[d]) continue;
    strides[5] = batch_bytes;
    refuse(scales.name, " has strides ", scales.strides_text(), "; expected ", tuple_text(strides),
           ": making the 6-D view contiguous destroys its layout");
  }
  return scales.strides[5];
}

Strided<const std::uint8_t> scale_rows(const Array& scales, const Shape& shape, const Encoding& encoding) {
  expect_scale_type(scales, encoding.format);
  const auto* const first = static_cast<const std::uint8_t*>(scales.data);
  if (encoding.layout == ScaleLayout::interleaved) {
    return {first, 0, interleaved_batch_stride(scales, encoding.format, shape)};
  }
  const FormatSizes sizes = sizes_of(encoding.format, encoding.storage);
  const Shape expected{ceil_div(shape.rows, sizes.block_rows), ceil_div(shape.cols, sizes.block), shape.batches};
  if ((scales.ndim != 2 && scales.ndim != 3) || matrices(scales).shape != expected) {
    refuse(scales.name, " has shape ", scales.shape_text(), "; expected ", expected, " plain scales for shape ", shape,
           " in blocks of ", sizes.block_rows, 'x', sizes.block);
  }
  const Matrices layout = matrices(scales);
  return {first, layout.row_stride * sizes.scale_bytes, layout.batch_stride * sizes.scale_bytes};
}

/// (format, scale layout, a block's rows or 0, whether codes are packed) -> their tag
ffi::Any tag(Reader& in) {
  Encoding encoding{parse<Format>({"format"}, in.next()), parse<ScaleLayout>({"scale_layout"}, in.next())};
  encoding.storage.block_rows = in.next().cast<int>();
  encoding.storage.codes = in.next().cast<bool>() ? CodeLayout::packed : CodeLayout::bytes;
  if (encoding.storage.codes == CodeLayout::bytes && !is_mxfp6(encoding.format)) {
    refuse("packed is False; expected True, since ", name(encoding.format), " is always packed");
  }
  plan::validate_shape({}, encoding.format, encoding.layout, {}, encoding.storage);
  return encoding.tag();
}

/// () -> for each format: its name, the bits of a packed code, and the elements of a row that share a scale
ffi::Any format_sizes(Reader& /*in*/) {
  ffi::Array<ffi::Array<ffi::Any>> list;
  for (int i = 0; !name(static_cast<Format>(i)).empty(); ++i) {
    const auto format = static_cast<Format>(i);
    list.push_back({ffi::String(std::string(name(format))), sizes_of(format).bits, sizes_of(format).block});
  }
  return list;
}

/// (data, scales, global scale, tag, then for each tensor the addresses of its DLPack table and itself) -> a HeldView
ffi::Any view_qtensor(Reader& in) {
  const QuantizedView view = in.qtensor({});
  const auto held = ffi::make_object<HeldView>(view, in.call.device());
  const auto next_address = [&] { return std::bit_cast<void*>(in.next().cast<std::intptr_t>()); };
  while (!in.done()) {
    const auto* table = static_cast<const DLPackExchangeAPI*>(next_address());
    held->watch(table, next_address());
  }
  return ffi::ObjectRef(held);
}

/// (HeldView or None, ...) -> whether any is missing, or has a tensor that has been moved or reshaped
ffi::Any any_stale(Reader& in) {
  bool stale = false;
  while (!in.done() && !stale) stale = in.peek() == nullptr || in.next().cast<const HeldView*>()->is_stale();
  return stale;
}

}  // namespace

// A byte for each member.
Encoding Encoding::from_tag(int tag) {
  const auto byte = [tag](int index) { return tag >> 8 * index & 0xFF; };
  return {static_cast<Format>(byte(3)), static_cast<ScaleLayout>(byte(2)), {static_cast<CodeLayout>(byte(1)), byte(0)}};
}

int Encoding::tag() const {
  return static_cast<int>(format) << 24 | static_cast<int>(layout) << 16 | static_cast<int>(storage.codes) << 8 |
         storage.block_rows;
}

QuantizedView quantized(Call& call, const Array& data, const Argument& scales_name, ffi::AnyView scales,
                        const Encoding& encoding) {
  const auto& [format, layout, storage] = encoding;
  const FormatSizes sizes = sizes_of(format, storage);
  expect_code_type(data, format, sizes.bits);
  const Matrices codes = matrices(data);
  if (codes.shape.cols * 8 % sizes.bits != 0) {
    refuse(data.name, " has rows of ", codes.shape.cols, " bytes; expected a multiple of 24 for packed ", name(format));
  }
  const Shape shape{codes.shape.rows, codes.shape.cols * 8 / sizes.bits, codes.shape.batches};
  plan::validate_shape(data.name, format, layout, shape, storage);
  if (sizes.scale_bytes == 0 && scales != nullptr) {
    refuse(scales_name, " is given; expected None, since ", name(format), " has only a global_scale");
  }
  return {format,
          shape,
          {static_cast<const std::uint8_t*>(data.data), codes.row_stride, codes.batch_stride},
          sizes.scale_bytes == 0 ? Strided<const std::uint8_t>{}
                                 : scale_rows(call.array(scales_name, scales), shape, encoding),
          layout,
          {},
          storage};
}

// NOLINTBEGIN(bugprone-reserved-identifier): the loader looks for this prefix
BLOCKSCALE_BIND(tag)
BLOCKSCALE_BIND(format_sizes)
BLOCKSCALE_BIND(view_qtensor)
BLOCKSCALE_BIND(any_stale)
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace blockscale::python
