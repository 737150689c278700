// The limits of sizes, and the checks of a product's arguments. A call that passes these may be launched.
#pragma once

#include "blockscale/gemm.hpp"
#include "plan/refuse.hpp"

namespace blockscale::plan {

/// The most rows, columns or batches. The kernels count these in 32 bits, with room to round up; offsets have 64.
inline constexpr std::int64_t kMaxExtent = std::int64_t{1} << 30;

/// The most elements of one operand or output. It keeps counts of tiles within 32 bits.
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 40;

/// Checks the format, the layout, and that the shape is within the limits and holds whole blocks.
void validate_shape(const Argument& argument, Format format, ScaleLayout layout, const Shape& shape,
                    const Storage& storage);

void validate_options(const GemmOptions& options);

/// Refuses a scale that is derived from several rows, if rows are to be independent.
void validate_invariance(const Group& group, const GemmOptions& options);

/// Errors give the index, unless it is negative. The batches of b are left to the caller if they are `routed`.
void validate_product(const Group& group, int device, std::int64_t index = -1, bool routed = false);

void validate_weights(const Argument& argument, const QuantizedView& b, int device);

void validate_vector(const Argument& argument, const VectorView& vector);

void validate_groups(std::span<const Group> groups, int device);

void validate_workspace(const Context& context, std::size_t needed, int alignment);

void validate_extent(const Argument& argument, const Shape& shape);

inline const Shape& shape_of_a(const Group& group) { return group.dense_a ? group.dense_a->shape : group.a.shape; }

inline Shape shape_of_result(const Group& group) {
  return {shape_of_a(group).rows, group.b.shape.rows, shape_of_a(group).batches};
}

inline bool is_empty(const Shape& shape) { return shape.rows == 0 || shape.cols == 0 || shape.batches == 0; }

}  // namespace blockscale::plan
