#include "api/batches.hpp"

#include "format/input.hpp"
#include "plan/validate.hpp"

namespace blockscale {
namespace {

/// Makes `row_stride` step through the rows of all batches, if one stride can.
bool stack(std::int64_t& row_stride, std::int64_t batch_stride, std::int64_t rows) {
  if (rows == 1) row_stride = batch_stride;
  return batch_stride == rows * row_stride;
}

template <class Rows>
bool stack(Rows& view, std::int64_t rows) {
  return view.data == nullptr || stack(view.row_stride, view.batch_stride, rows);
}

template <class View>
bool stack_scales(View& q) {
  const std::int64_t rows = q.shape.rows;
  if (q.scale_layout == ScaleLayout::interleaved) {
    return rows % Interleaved::kRows == 0 && q.scales.batch_stride == scale_bytes(q.format, q.scale_layout, q.shape);
  }
  const int block_rows = sizes_of(q.format, q.storage).block_rows;
  return rows % block_rows == 0 && stack(q.scales, rows / block_rows);
}

bool stack_output(Group& group) {
  const Shape shape = plan::shape_of_result(group);
  const auto [rows, n, batches] = shape;
  if (!group.quantized_out) {
    group.out.shape = {rows * batches, n};
    return stack(group.out, rows);
  }
  QuantizedOutput& out = group.quantized_out->out;
  const bool stacks = out.shape == shape && stack(out.codes, rows) && stack_scales(out) &&
                      stack(out.global_scale, rows) && stack(group.quantized_out->given.array, rows);
  out.shape = {rows * batches, n};
  return stacks;
}

template <class View>
bool is_shared(const View& view) {
  return view.data == nullptr || view.batch_stride == 0;
}

/// The group as one batch of all its rows, if that is the same product.
std::optional<Group> stacked(Group group) {
  const auto [rows, k, batches] = plan::shape_of_a(group);
  QuantizedView& a = group.a;
  const QuantizedView& b = group.b;
  VectorView& row_scale = group.row_scale;
  const bool shares_columns = is_shared(b.codes) && is_shared(b.scales) && is_shared(b.global_scale.array) &&
                              is_shared(group.alpha.array) && is_shared(group.bias);
  if (!shares_columns || rows * batches > plan::kMaxExtent || !Input::of(group.input).is_plain()) return std::nullopt;
  const bool stacks_a = group.dense_a ? stack(*group.dense_a, rows)
                                      : stack(a.codes, rows) && stack_scales(a) && stack(a.global_scale.array, rows);
  const bool stacks_row_scale = row_scale.data == nullptr || stack(row_scale.stride, row_scale.batch_stride, rows);
  if (!stacks_a || !stacks_row_scale || !stack_output(group)) return std::nullopt;
  (group.dense_a ? group.dense_a->shape : a.shape) = {rows * batches, k};
  return group;
}

void append_batches(Group group, std::vector<Product>& products) {
  QuantizedView& b = group.b;
  if (b.shape.batches == 1) b.codes.batch_stride = b.scales.batch_stride = b.global_scale.array.batch_stride = 0;
  group = stacked(group).value_or(group);
  const std::int64_t batches = plan::shape_of_a(group).batches;
  for (std::int64_t batch = 0; batch < batches; ++batch) products.push_back(product_of(group, batch));
}

}  // namespace

std::vector<Product> single_products(std::span<const Group> groups) {
  std::vector<Product> products;
  products.reserve(groups.size());
  for (const Group& group : groups) {
    const Shape shape = plan::shape_of_result(group);
    if (plan::is_empty(shape)) continue;
    if (shape.batches == 1) {
      products.push_back(product_of(group, 0));
    } else {
      append_batches(group, products);
    }
  }
  return products;
}

}  // namespace blockscale
