// A layer of experts: sort the slots, multiply by gate_up with the activation, multiply by down, and combine.
#include <limits>

#include "api/hardware.hpp"
#include "api/moe.hpp"
#include "api/routed.hpp"
#include "cpu/cpu.hpp"
#include "plan/validate.hpp"
#include "plan/validate_moe.hpp"

namespace blockscale {
namespace {

Gate gate_of(const MoeLayer& layer) {
  if (layer.activation == Activation::gpt_oss) return {0, layer.limit.value_or(7.0F), 1.702F, 1.0F};
  return {static_cast<std::int32_t>(layer.down.shape.cols),
          layer.limit.value_or(std::numeric_limits<float>::infinity()), 1.0F, 0.0F};
}

}  // namespace

Moe::Buffers Moe::buffers_from(Arena& arena) const {
  const auto [hidden, inner, experts] = layer_.down.shape;
  const std::int64_t column_bytes = std::int64_t{slots_} * element_bytes(layer_.x.dtype);
  return {arena.take<std::int32_t>(experts), arena.take<std::int32_t>(slots_), arena.take<std::int32_t>(slots_),
          arena.take<std::byte>(column_bytes * inner), arena.take<std::byte>(column_bytes * hidden)};
}

std::vector<RoutedProduct> Moe::products(const Buffers& buffers) const {
  const auto [hidden, inner, experts] = layer_.down.shape;
  const DType dtype = layer_.x.dtype;
  const auto routed = [&](const DenseView& a, const QuantizedView& b, const VectorView& bias, const DenseOutput& out) {
    return routed_product({.b = b, .out = out, .dense_a = a, .bias = bias}, {.offsets = buffers.ends});
  };
  std::vector<RoutedProduct> both;
  both.reserve(2);
  if (inner != 0) {
    RoutedProduct& first =
        both.emplace_back(routed({layer_.x.data, dtype, {slots_, hidden}, layer_.x.row_stride}, layer_.gate_up,
                                 layer_.gate_up_bias, {buffers.gated, dtype, {slots_, inner}, inner}));
    first.experts.sources = buffers.sources;
    first.product.epilogue.ending = Ending::gated;
    first.product.epilogue.gate = gate_of(layer_);
  }
  both.push_back(routed({buffers.gated, dtype, {slots_, inner}, inner}, layer_.down, layer_.down_bias,
                        {buffers.results, dtype, {slots_, hidden}, hidden}));
  // The gathering of the tokens has waited for the sort.
  for (RoutedProduct& product : both) product.sizes_are_early = inner != 0;
  return both;
}

Moe::Moe(const MoeLayer& layer, int device, const GemmOptions& options) : layer_(layer), options_(options) {
  plan::validate_layer(layer, device);
  plan::validate_options(options);
  backend_ = plan::choose_backend(options.backend, hardware_of(device));
  const Shape& choices = layer.topk_weights.shape;
  top_k_ =
      plan::is_empty(layer.out.shape) || layer.down.shape.batches == 0 ? 0 : static_cast<std::int32_t>(choices.cols);
  slots_ = static_cast<std::int32_t>(choices.rows * top_k_);
  if (slots_ == 0) return;
  if (options.expected_m == 0) options_.expected_m = ceil_div(slots_, layer.down.shape.batches);
  Arena arena;
  for (const RoutedProduct& product : products(buffers_from(arena))) {
    workspace_bytes_ = std::max(workspace_bytes_, routed_workspace(product, backend_, options_));
  }
  buffer_bytes_ = arena.needed();
  workspace_bytes_ += buffer_bytes_;
}

void Moe::run(const Context& context) const {
  plan::validate_workspace(context, workspace_bytes_, 1);
  if (plan::is_empty(layer_.out.shape)) return;
  const bool on_cpu = context.device == kCpu;
  Arena arena(context.workspace.data());
  const Buffers buffers = buffers_from(arena);
  if (slots_ != 0) {
    const SlotSort sort{layer_.topk_ids,
                        slots_,
                        top_k_,
                        Divisor::of(top_k_),
                        static_cast<std::int32_t>(layer_.down.shape.batches),
                        buffers.ends,
                        buffers.sources,
                        buffers.rows};
    on_cpu ? cpu::sort_slots(sort) : cuda::sort_slots(sort, context);
    const Context rest{context.device, context.stream, context.workspace.subspan(buffer_bytes_)};
    for (const RoutedProduct& product : products(buffers)) run_routed(product, backend_, options_, rest);
  }
  const SlotCombine combine{buffers.rows, buffers.results, layer_.x.dtype, top_k_, layer_.topk_weights, layer_.out};
  on_cpu ? cpu::combine_slots(combine) : cuda::combine_slots(combine, context);
}

void moe(const MoeLayer& layer, const Context& context, const GemmOptions& options) {
  Moe(layer, context.device, options).run(context);
}

std::size_t moe_workspace(const MoeLayer& layer, const Context& context, const GemmOptions& options) {
  return Moe(layer, context.device, options).workspace_bytes();
}

}  // namespace blockscale
