#include "plan/validate.hpp"

#include <vector>

#include "plan/checks.hpp"
#include "plan/validate_quantize.hpp"

namespace blockscale::plan {
namespace {

void validate_activations(const Argument& argument, const Group& group, int device) {
  const QuantizedView& a = group.a;
  if (!group.dense_a) {
    validate_operand(argument, a);
    if (a.storage.codes == CodeLayout::prepared) refuse(argument, " is prepared; expected only b to be");
    if (group.quantize_a || group.input.rope || group.input.span != 0 || group.input.span_stride != 0) {
      refuse(argument, " is quantized; expected unquantized values with quantize_a, inverse_rope or spans");
    }
    return;
  }
  if (a.codes.data != nullptr || a.global_scale.array.data != nullptr || a.global_scale.value != 1.0F) {
    refuse(argument, " is set, and so is dense_a; expected only one of them");
  }
  validate_dense(argument, *group.dense_a, group.dense_a->shape);
  validate_input(group.input, group.dense_a->shape);
  if (const auto& quantization = group.quantize_a) {
    validate_enum({"quantize_a"}, quantization->format);
    validate_shape(argument, quantization->format, ScaleLayout::plain, group.dense_a->shape, storage_of(*quantization));
    validate_quantization(*quantization);
  } else if (group.dense_a->dtype == DType::float32 && device != kCpu) {
    refuse(argument, " is float32 on ", device_name(device), "; expected bfloat16, float16 or a quantized matrix, ",
           "since only the CPU multiplies float32 values");
  }
}

/// Outputs may interleave, so overlap is not checked in general. This finds the likely slip: one buffer given twice.
void validate_distinct_outputs(std::span<const Group> groups) {
  std::vector<std::pair<const void*, std::int64_t>> starts;
  starts.reserve(groups.size());
  for (std::int64_t i = 0; i < std::ssize(groups); ++i) {
    const Group& group = groups[i];
    if (is_empty(shape_of_result(group))) continue;
    starts.emplace_back(group.quantized_out ? group.quantized_out->out.codes.data : group.out.data, i);
  }
  std::ranges::sort(starts);
  const auto twin = std::ranges::adjacent_find(starts, {}, [](const auto& start) { return start.first; });
  if (twin == starts.end()) return;
  refuse(Argument{"out", twin[1].second}, " starts where ", Argument{"out", twin->second},
         " does; expected outputs that do not overlap");
}

}  // namespace

void validate_weights(const Argument& argument, const QuantizedView& b, int device) {
  constexpr int kTileAlignment = 16;
  validate_operand(argument, b);
  if (b.storage.codes != CodeLayout::prepared) return;
  if (device == kCpu) refuse(argument, " is prepared for a GPU; expected packed codes on the CPU");
  if (is_empty(b.shape)) return;
  validate_pointer(argument.dot("codes"), b.codes.data, kTileAlignment, true);
  if (b.shape.batches > 1 && b.codes.batch_stride % kTileAlignment != 0) {
    refuse(argument.dot("codes"), " has a batch stride of ", b.codes.batch_stride, "; expected a multiple of ",
           kTileAlignment);
  }
  if (sizes_of(b.format).scale_bytes == 1 && b.scale_layout != ScaleLayout::interleaved) {
    refuse(argument.dot("scale_layout"), " is 'plain'; expected 'interleaved', as `prepare` gives with its codes");
  }
}

void validate_vector(const Argument& argument, const VectorView& vector) {
  if (vector.data == nullptr) return;
  validate_enum(argument.dot("dtype"), vector.dtype);
  validate_pointer(argument, vector.data, element_bytes(vector.dtype), true);
}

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

void validate_options(const GemmOptions& options) {
  validate_enum({"backend"}, options.backend);
  const TileHint& tile = options.tile;
  if ((tile.weight_rows != 0 && tile.weight_rows != 128 && tile.weight_rows != 256) || tile.tokens < 0) {
    refuse("tile is (", tile.weight_rows, ", ", tile.tokens, "); expected 0, 128 or 256 weight rows and tokens >= 0");
  }
  if (options.expected_m < 0 || options.expected_m > kMaxExtent) {
    refuse("expected_m is ", options.expected_m, "; expected a size from 0 to ", kMaxExtent);
  }
}

void validate_invariance(const Group& group, const GemmOptions& options) {
  if (!options.batch_invariant || !group.quantize_a) return;
  if (group.quantize_a->global_scale == GlobalScaleMode::tensor) {
    refuse("quantize_a has the global_scale 'tensor'; expected 'row' or a value, since batch_invariant is set");
  }
  if (group.quantize_a->block_rows > 1) {
    refuse("quantize_a has blocks of 128x128; expected 1x128, since batch_invariant is set");
  }
}

void validate_product(const Group& group, int device, std::int64_t index, bool routed) {
  const Argument a{"a", index};
  const Argument b{"b", index};
  validate_activations(a, group, device);
  validate_weights(b, group.b, device);
  const auto [m, k, batches] = shape_of_a(group);
  const Shape& weights = group.b.shape;
  if (weights.cols != k) refuse(b, " has K = ", weights.cols, "; expected ", k, ", as in ", a);
  if (!routed && weights.batches != batches && weights.batches != 1) {
    refuse(b, " has ", weights.batches, " batches; expected ", batches, ", as in ", a, batches == 1 ? "" : ", or 1");
  }
  const Argument out{"out", index};
  if (group.quantized_out) {
    if (group.out.data != nullptr) refuse(out, " is set, and so is quantized_out; expected only one of them");
    validate_result(out, *group.quantized_out, {m, weights.rows, batches});
  } else {
    validate_dense(out, group.out, {m, weights.rows, batches});
  }
  const Factor& alpha = group.alpha;
  validate_factor({"alpha", index}, alpha);
  if (alpha.array.data != nullptr && alpha.array.row_stride != 0) {
    refuse(Argument{"alpha", index}, " has a row stride of ", alpha.array.row_stride,
           "; expected 0: one value a batch");
  }
  validate_vector({"bias", index}, group.bias);
  validate_vector({"row_scale", index}, group.row_scale);
}

void validate_groups(std::span<const Group> groups, int device) {
  for (std::int64_t i = 0; i < std::ssize(groups); ++i) validate_product(groups[i], device, i);
  validate_distinct_outputs(groups);
}

void validate_workspace(const Context& context, std::size_t needed, int alignment) {
  if (context.workspace.size() < needed) {
    refuse("workspace has ", context.workspace.size(), " bytes; expected at least ", needed);
  }
  validate_pointer({"workspace"}, context.workspace.data(), alignment, needed != 0);
}

}  // namespace blockscale::plan
