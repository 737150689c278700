#include "plan/validate.hpp"

#include <vector>

#include "plan/checks.hpp"

namespace blockscale::plan {
namespace {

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

void validate_workspace(const Context& context, std::size_t needed, int alignment) {
  if (context.workspace.size() < needed) {
    refuse("workspace has ", context.workspace.size(), " bytes; expected at least ", needed);
  }
  validate_pointer({"workspace"}, context.workspace.data(), alignment, needed != 0);
}

}  // namespace blockscale::plan
