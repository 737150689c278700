#include "plan/validate.hpp"

#include <cmath>
#include <vector>

#include "format/dense.hpp"
#include "format/formats.hpp"
#include "format/scale_layout.hpp"

namespace blockscale::plan {
namespace {

template <class Enum>
void validate_enum(const Argument& argument, Enum value) {
  if (name(value).empty()) refuse(argument, " is ", static_cast<int>(value), "; expected one of its enumerators");
}

void validate_pointer(const Argument& argument, const void* pointer, int alignment, bool used) {
  if (used && pointer == nullptr) refuse(argument, " is null; expected a pointer to its data");
  if (used && !is_aligned(pointer, alignment)) {
    refuse(argument, " is at ", pointer, "; expected an address that is a multiple of ", alignment);
  }
}

/// No two rows of an output may share memory. Batches may lie outside the rows or between them.
void validate_distinct_rows(const Argument& argument, const Shape& shape, std::int64_t row_stride,
                            std::int64_t batch_stride) {
  if (is_empty(shape)) return;
  std::array<std::pair<std::int64_t, std::int64_t>, 2> axes{
      {{std::abs(row_stride), shape.rows}, {std::abs(batch_stride), shape.batches}}};
  std::ranges::sort(axes);
  std::int64_t span = shape.cols;
  for (const auto& [stride, size] : axes) {
    if (size > 1 && stride < span) {
      refuse(argument, " has a stride of ", stride, ", so its rows overlap; expected at least ", span);
    }
    span += stride * (size - 1);
  }
}

template <class Void>
void validate_dense(const Argument& argument, const BasicDenseView<Void>& view, const Shape& expected) {
  validate_enum(argument.dot("dtype"), view.dtype);
  validate_extent(argument, view.shape);
  if (view.shape != expected) refuse(argument, " has shape ", view.shape, "; expected ", expected);
  validate_pointer(argument, view.data, element_bytes(view.dtype), !is_empty(view.shape));
  if constexpr (!std::is_const_v<Void>)
    validate_distinct_rows(argument, view.shape, view.row_stride, view.batch_stride);
}

template <class View>
void validate_quantized(const Argument& argument, const View& q) {
  validate_shape(argument, q.format, q.scale_layout, q.shape, q.storage);
  validate_pointer(argument.dot("codes"), q.codes.data, 1, !is_empty(q.shape));
  const int scale_bytes = sizes_of(q.format).scale_bytes;
  validate_pointer(argument.dot("scales"), q.scales.data, scale_bytes, scale_bytes != 0 && !is_empty(q.shape));
}

void validate_factor(const Argument& argument, const Factor& factor) {
  validate_pointer(argument, factor.array.data, sizeof(float), factor.array.data != nullptr);
}

void validate_operand(const Argument& argument, const QuantizedView& q) {
  validate_quantized(argument, q);
  validate_factor(argument.dot("global_scale"), q.global_scale);
}

/// Outputs may interleave, so overlap is not checked in general. This finds the likely slip: one buffer given twice.
void validate_distinct_outputs(std::span<const Group> groups) {
  std::vector<std::pair<const void*, std::int64_t>> starts;
  starts.reserve(groups.size());
  for (std::int64_t i = 0; i < std::ssize(groups); ++i) {
    if (!is_empty(groups[i].out.shape)) starts.emplace_back(groups[i].out.data, i);
  }
  std::ranges::sort(starts);
  const auto twin = std::ranges::adjacent_find(starts, {}, [](const auto& start) { return start.first; });
  if (twin == starts.end()) return;
  refuse(Argument{"out", twin[1].second}, " starts where ", Argument{"out", twin->second},
         " does; expected outputs that do not overlap");
}

void validate_global_scale_output(const QuantizedOutput& out, const QuantizeOptions& options) {
  const Argument argument{"out", -1, "global_scale"};
  const Strided<float>& stored = out.global_scale;
  const bool dynamic = options.global_scale == GlobalScaleMode::tensor || options.global_scale == GlobalScaleMode::row;
  const bool array = !dynamic && options.given.array.data != nullptr;
  bool by_row = options.global_scale == GlobalScaleMode::row || (array && options.given.array.row_stride != 0);
  bool by_batch = dynamic || (array && options.given.array.batch_stride != 0);
  const Shape scales{stored.row_stride != 0 ? out.shape.rows : 1, 1, stored.batch_stride != 0 ? out.shape.batches : 1};
  validate_pointer(argument, stored.data, sizeof(float), !is_empty(scales));
  validate_distinct_rows(argument, scales, stored.row_stride, stored.batch_stride);
  if (out.shape.rows == 0 || out.shape.batches == 0) by_row = by_batch = false;  // no row needs any
  if (by_row && scales.rows < out.shape.rows) refuse(argument, " has a row stride of 0; expected a scale for each row");
  if (by_batch && scales.batches < out.shape.batches) {
    refuse(argument, " has a batch stride of 0; expected a scale for each batch");
  }

  const Argument given{options.global_scale == GlobalScaleMode::inverse ? "inverse_global_scale" : "global_scale"};
  const float value = options.given.value;
  validate_factor(given, options.given);
  if (dynamic && (options.given.array.data != nullptr || value != 1.0F)) {
    refuse("options.given is set while options.global_scale is '", name(options.global_scale),
           "'; expected 'given' or 'inverse'");
  }
  if (!array && !(value > 0 && std::isfinite(value) && std::isfinite(1.0F / value))) {
    refuse(given, " is ", value, "; expected a positive number that is finite in FP32, as its reciprocal is");
  }
}

}  // namespace

void validate_extent(const Argument& argument, const Shape& shape) {
  const auto [least, most] = std::minmax({shape.rows, shape.cols, shape.batches});
  if (least < 0 || most > kMaxExtent) {
    refuse(argument, " has shape ", shape, "; expected each size to be from 0 to ", kMaxExtent);
  }
  if (shape.batches != 0 && shape.rows * shape.cols > kMaxElements / shape.batches) {
    refuse(argument, " has shape ", shape, "; expected at most ", kMaxElements, " elements");
  }
}

void validate_shape(const Argument& argument, Format format, ScaleLayout layout, const Shape& shape,
                    const Storage& storage) {
  validate_enum(argument.dot("format"), format);
  validate_enum(argument.dot("scale_layout"), layout);
  validate_enum(argument.dot("storage.codes"), storage.codes);
  validate_extent(argument, shape);
  const FormatSizes sizes = sizes_of(format, storage);
  if (shape.cols % sizes.k_multiple != 0) {
    refuse(argument, " has K = ", shape.cols, "; expected a multiple of ", sizes.k_multiple, " for ", name(format));
  }
  if (layout == ScaleLayout::interleaved && sizes.scale_bytes != 1) {
    refuse(argument.dot("scale_layout"), " is 'interleaved'; expected 'plain' for ", name(format));
  }
  if (storage.codes == CodeLayout::bytes && !is_mxfp6(format)) {
    refuse(argument.dot("storage.codes"), " is 'bytes'; expected 'packed' for ", name(format));
  }
  const bool has_rows = format == Format::fp8_block;
  if (storage.block_rows != 0 && !(has_rows && (storage.block_rows == 1 || storage.block_rows == 128))) {
    refuse(argument.dot("storage.block_rows"), " is ", storage.block_rows, "; expected ", has_rows ? "1 or 128" : "0",
           " for ", name(format));
  }
}

void validate_gemm(std::span<const Group> groups, const GemmOptions& options) {
  validate_enum({"backend"}, options.backend);
  const TileHint& tile = options.tile;
  if ((tile.weight_rows != 0 && tile.weight_rows != 128 && tile.weight_rows != 256) || tile.tokens < 0) {
    refuse("tile is (", tile.weight_rows, ", ", tile.tokens, "); expected 0, 128 or 256 weight rows and tokens >= 0");
  }
  for (std::int64_t i = 0; i < std::ssize(groups); ++i) {
    const auto& [a, b, out, alpha, dense_a, bias, row_scale] = groups[i];
    validate_operand({"a", i}, a);
    validate_operand({"b", i}, b);
    if (b.shape.cols != a.shape.cols) {
      refuse(Argument{"b", i}, " has K = ", b.shape.cols, "; expected ", a.shape.cols, ", as in ", Argument{"a", i});
    }
    if (b.shape.batches != a.shape.batches) {
      refuse(Argument{"b", i}, " has ", b.shape.batches, " batches; expected ", a.shape.batches, ", as in ",
             Argument{"a", i});
    }
    validate_dense({"out", i}, out, {a.shape.rows, b.shape.rows, a.shape.batches});
    validate_factor({"alpha", i}, alpha);
    if (alpha.array.data != nullptr && alpha.array.row_stride != 0) {
      refuse(Argument{"alpha", i}, " has a row stride of ", alpha.array.row_stride, "; expected 0: one value a batch");
    }
  }
  validate_distinct_outputs(groups);
}

void validate_quantize(const DenseView& x, const QuantizedOutput& out, const Context& context,
                       const QuantizeOptions& options) {
  validate_enum({"rule"}, options.rule);
  validate_enum({"global_scale"}, options.global_scale);
  validate_quantized({"out"}, out);
  validate_dense({"x"}, x, out.shape);
  validate_pointer({"counts"}, options.counts, sizeof(std::int32_t), options.counts != nullptr);

  const auto [rows, cols, batches] = out.shape;
  const std::int64_t blocks = cols / sizes_of(out.format).block;
  validate_distinct_rows({"out", -1, "codes"}, {rows, cols * sizes_of(out.format, out.storage).bits / 8, batches},
                         out.codes.row_stride, out.codes.batch_stride);
  const Shape scales = out.scale_layout == ScaleLayout::plain
                           ? Shape{rows, blocks, batches}
                           : Shape{1, scale_bytes(out.format, out.scale_layout, out.shape), batches};
  validate_distinct_rows({"out", -1, "scales"}, scales, out.scales.row_stride, out.scales.batch_stride);
  validate_global_scale_output(out, options);
  validate_workspace(context, quantize_workspace(x.shape, options), sizeof(float));
}

void validate_workspace(const Context& context, std::size_t needed, int alignment) {
  if (context.workspace.size() < needed) {
    refuse("workspace has ", context.workspace.size(), " bytes; expected at least ", needed);
  }
  validate_pointer({"workspace"}, context.workspace.data(), alignment, needed != 0);
}

void validate_dequantize(const QuantizedView& q, const DenseOutput& out) {
  validate_operand({"q"}, q);
  validate_dense({"out"}, out, q.shape);
}

}  // namespace blockscale::plan
