#include "plan/validate_moe.hpp"

#include "plan/checks.hpp"

namespace blockscale::plan {
namespace {

void validate_tokens(const DenseView& x, int device) {
  validate_dense({"x"}, x, {x.shape.rows, x.shape.cols});
  if (x.dtype == DType::float32 && device != kCpu) {
    refuse("x is float32 on ", device_name(device), "; expected bfloat16 or float16, since only the CPU multiplies ",
           "float32 values");
  }
}

void validate_experts(const MoeLayer& layer, int device) {
  validate_weights({"gate_up"}, layer.gate_up, device);
  validate_weights({"down"}, layer.down, device);
  const Shape& gate_up = layer.gate_up.shape;
  const std::int64_t hidden = layer.x.shape.cols;
  if (gate_up.cols != hidden) refuse("gate_up has K = ", gate_up.cols, "; expected ", hidden, ", as in x");
  if (gate_up.rows % 2 != 0) refuse("gate_up has ", gate_up.rows, " rows; expected an even number");
  const Shape down{hidden, gate_up.rows / 2, gate_up.batches};
  if (layer.down.shape != down) {
    refuse("down has shape ", layer.down.shape, "; expected ", down, ", since gate_up has shape ", gate_up);
  }
  validate_vector({"gate_up_bias"}, layer.gate_up_bias);
  validate_vector({"down_bias"}, layer.down_bias);
}

void validate_slots(const MoeLayer& layer) {
  const Shape choices{layer.x.shape.rows, layer.topk_weights.shape.cols};
  validate_dense({"topk_weights"}, layer.topk_weights, choices);
  const IndexView& ids = layer.topk_ids;
  validate_pointer({"topk_ids"}, ids.data, ids.is_int64 ? sizeof(std::int64_t) : sizeof(std::int32_t),
                   !is_empty(choices));
  if (choices.rows > 1 && ids.stride > 0 && ids.stride < choices.cols) {  // such as IndexView's default of 1
    refuse("topk_ids has a stride of ", ids.stride, " between tokens; expected at least top_k = ", choices.cols);
  }
  const std::int64_t slots = choices.rows * choices.cols;
  const std::int64_t widest = std::max({layer.gate_up.shape.rows, layer.x.shape.cols, std::int64_t{1}});
  if (const std::int64_t most = std::min(kMaxExtent, kMaxElements / widest); slots > most) {
    refuse("topk_ids has ", slots, " items; expected at most ", most);
  }
}

}  // namespace

void validate_routed(const Group& product, const Routing& routing, int device) {
  validate_product(product, device, -1, true);
  if (product.quantized_out && product.quantized_out->out.shape != shape_of_result(product)) {
    refuse("out has shape ", product.quantized_out->out.shape, "; expected ", shape_of_result(product),
           ", since experts cannot lie side by side");
  }
  const std::int64_t experts = product.b.shape.batches;
  const bool masked = routing.counts != nullptr;
  if (masked && routing.offsets != nullptr) refuse("offsets and counts are both given; expected one of them");
  if (experts == 0) return;
  if (!masked && routing.offsets == nullptr) refuse("neither offsets nor counts is given; expected one of them");
  validate_pointer({masked ? "counts" : "offsets"}, masked ? routing.counts : routing.offsets, sizeof(std::int32_t),
                   true);
  const Shape& a = shape_of_a(product);
  if (masked && a.batches != experts) {
    refuse("a has shape ", a, "; expected ", experts, " batches with counts, one for each expert of b");
  }
  if (!masked && a.batches != 1) refuse("a has shape ", a, "; expected (rows, K) with offsets");
}

void validate_layer(const MoeLayer& layer, int device) {
  validate_tokens(layer.x, device);
  validate_experts(layer, device);
  validate_slots(layer);
  validate_dense({"out"}, layer.out, layer.x.shape);
  validate_enum({"activation"}, layer.activation);
  if (layer.limit && !(*layer.limit > 0)) refuse("limit is ", *layer.limit, "; expected a positive number");
}

}  // namespace blockscale::plan
