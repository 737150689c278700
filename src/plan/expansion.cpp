#include "plan/expansion.hpp"

#include "format/dense.hpp"
#include "format/scale_layout.hpp"

namespace blockscale::plan {
namespace {

/// Removes the first rows of a group, a whole number of scale atoms, and returns them as a group of their own.
Group split_off(Group& group, std::int64_t rows) {
  Group head = group;
  head.a.shape.rows = head.out.shape.rows = rows;
  QuantizedView& a = group.a;
  if (a.shape.cols != 0) {
    a.codes.data = row_of(a.codes, rows);
    a.scales.data = scale_of<Nvfp4>(a, rows, 0);
  }
  if (a.global_scale.array.data != nullptr) a.global_scale.array.data = row_of(a.global_scale.array, rows);
  group.out.data =
      static_cast<std::byte*>(group.out.data) + rows * group.out.row_stride * element_bytes(group.out.dtype);
  a.shape.rows = group.out.shape.rows -= rows;
  return head;
}

}  // namespace

Passes plan_passes(std::vector<Group> groups) {
  std::int64_t limit = kPaddingAllowance - kWorkspaceAlignment;
  for (const Group& group : groups) limit += 2 * group.a.shape.rows * group.a.shape.cols;

  Passes passes;
  std::int64_t used = 0;
  for (std::size_t g = 0; g < groups.size(); ++g) {
    const Shape shape = groups[g].a.shape;
    if (expanded_bytes(shape) > limit) {
      const std::int64_t rows = limit / expanded_bytes({Interleaved::kRows, shape.cols}) * Interleaved::kRows;
      if (rows > 0) {
        const Group head = split_off(groups[g], rows);
        groups.insert(groups.begin() + static_cast<std::ptrdiff_t>(g), head);
      }
    }
    const std::int64_t bytes = expanded_bytes(groups[g].a.shape);
    if (used > 0 && used + bytes > limit) {
      passes.ends.push_back(g);
      used = 0;
    }
    used += bytes;
    passes.workspace_bytes = std::max<std::size_t>(passes.workspace_bytes, used + kWorkspaceAlignment);
  }
  passes.ends.push_back(groups.size());
  passes.groups = std::move(groups);
  return passes;
}

}  // namespace blockscale::plan
