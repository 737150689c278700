#include "api/staging.hpp"

#include "api/arena.hpp"
#include "api/sweep.hpp"
#include "plan/validate_quantize.hpp"

namespace blockscale {
namespace {

constexpr int kRowAlignment = 16;  ///< The widest load of a GPU's kernels.

/// The global scale varies along the axes that it would from `quantize`, so that batches are stacked alike.
Quantizer quantizer_of(const DenseView& x, const InputOptions& input, const Quantization& quantization,
                       const std::int32_t* counts, Arena& arena) {
  QuantizeOptions options = plan::validate_quantization(quantization);
  options.counts = counts;
  options.input = input;
  const auto [rows, k, batches] = x.shape;
  QuantizedOutput out{quantization.format, x.shape};
  out.storage = plan::storage_of(quantization);
  const FormatSizes sizes = sizes_of(out.format, out.storage);
  out.codes = arena.take_rows(batches, rows, round_up(k * sizes.bits / 8, kRowAlignment));
  if (sizes.scale_bytes != 0) {
    out.scales =
        arena.take_rows(batches, ceil_div(rows, sizes.block_rows), ceil_div(k, sizes.block) * sizes.scale_bytes);
  }
  if (plan::has_global_scale(quantization)) {
    const plan::Varies varies = plan::axes_of(options);
    const std::int64_t in_batch = varies.by_row ? rows : 1;
    out.global_scale = {arena.take<float>(batches * in_batch), varies.by_row ? 1 : 0, varies.by_batch ? in_batch : 0};
  }
  const bool by_tensor = options.global_scale == GlobalScaleMode::tensor;
  return {x, Destination(out), options, arena.take<std::uint32_t>(by_tensor ? batches : 0)};
}

CopyInput copy_of(const DenseView& x, const InputOptions& input, Arena& arena) {
  const auto [rows, k, batches] = x.shape;
  return {x, Input::of(input),
          dense_output(arena.take<std::byte>(batches * rows * k * element_bytes(x.dtype)), x.dtype, x.shape)};
}

bool is_staged(const Group& group) { return needs_staging(group) && !plan::is_empty(plan::shape_of_result(group)); }

/// Gives each group its place, and fills it unless `context` is null.
std::vector<Group> stage(std::vector<Group> groups, const std::int32_t* counts, Arena& arena, const Context* context) {
  for (Group& group : groups) {
    if (!group.dense_a || !is_staged(group)) continue;
    const DenseView x = *group.dense_a;
    if (group.quantize_a) {
      const Quantizer quantizer = quantizer_of(x, group.input, *group.quantize_a, counts, arena);
      if (context != nullptr) quantize_checked(quantizer, *context);
      group.a = as_view(quantizer.out);
      group.dense_a.reset();
    } else {
      const CopyInput copy = copy_of(x, group.input, arena);
      if (context != nullptr) sweep(copy, *context);
      group.dense_a = dense_view(copy.out.data, copy.out.dtype, copy.out.shape);
    }
    group.quantize_a.reset();
    group.input = {};
  }
  return groups;
}

}  // namespace

bool needs_staging(const Group& group) { return group.quantize_a || !Input::of(group.input).is_plain(); }

Staging::Staging(std::span<const Group> groups, const std::int32_t* counts)
    : groups_(groups.begin(), groups.end()), counts_(counts) {
  Arena arena;
  planned_ = stage(groups_, counts_, arena, nullptr);
  if (std::ranges::any_of(groups, is_staged)) workspace_bytes_ = arena.needed();
}

std::vector<Group> Staging::run(Context& context) const {
  Arena arena(context.workspace.data());
  context.workspace = context.workspace.subspan(workspace_bytes_);
  return stage(groups_, counts_, arena, &context);
}

std::string Staging::explain() const {
  std::string text;
  for (const Group& group : groups_) {
    if (!is_staged(group)) continue;
    text += concat("first: a of shape ", plan::shape_of_a(group), " is ", group.input.rope ? "rotated and " : "",
                   group.quantize_a ? concat("quantized to ", name(group.quantize_a->format)) : "copied",
                   " into the workspace\n");
  }
  return text;
}

}  // namespace blockscale
