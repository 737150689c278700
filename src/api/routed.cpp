#include "api/routed.hpp"

#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"

namespace blockscale {
namespace {

std::int64_t step(const void* from, const void* to) {
  return static_cast<const std::byte*>(to) - static_cast<const std::byte*>(from);
}

MatrixSteps steps(const Matrix& from, const Matrix& to) {
  return {step(from.codes, to.codes), step(from.scales, to.scales)};
}

EpilogueSteps steps(const Epilogue& from, const Epilogue& to) {
  return {step(from.out, to.out),
          step(from.alpha.data, to.alpha.data),
          step(from.a_scale.data, to.a_scale.data),
          step(from.b_scale.data, to.b_scale.data),
          step(from.bias.data, to.bias.data),
          step(from.row_scale.data, to.row_scale.data),
          step(from.requantizer.scales, to.requantizer.scales),
          step(from.requantizer.given.data, to.requantizer.given.data),
          step(from.requantizer.stored, to.requantizer.stored)};
}

/// Makes every batch have the first one's rows of a and of the output, and whatever goes with those.
void share_rows(Group& group) {
  const auto share = [](auto&... views) { ((views.batch_stride = 0), ...); };
  share(group.a.codes, group.a.scales, group.a.global_scale.array, group.row_scale, group.out);
  if (group.dense_a) share(*group.dense_a);
  if (group.quantized_out) {
    QuantizedOutput& out = group.quantized_out->out;
    share(out.codes, out.scales, out.global_scale, group.quantized_out->given.array);
  }
}

}  // namespace

RoutedProduct routed_product(Group group, const Routing& routing) {
  const bool masked = routing.counts != nullptr;
  if (!masked) share_rows(group);
  const auto count = static_cast<std::int32_t>(group.b.shape.batches);
  const Product first = product_of(group, 0);
  const Product second = product_of(group, count > 1 ? 1 : 0);
  return {first,
          {masked ? routing.counts : routing.offsets, nullptr, count, masked, steps(first.a, second.a),
           steps(first.b, second.b), steps(first.epilogue, second.epilogue)}};
}

std::size_t routed_workspace(const RoutedProduct& routed, Backend backend, const GemmOptions& options) {
  return plan::runs_on_gpu(backend) ? plan::plan_routed(routed, backend, options).workspace_bytes : 0;
}

void run_routed(const RoutedProduct& routed, Backend backend, const GemmOptions& options, const Context& context) {
  if (plan::runs_on_gpu(backend)) {
    cuda::routed_gemm(plan::plan_routed(routed, backend, options), context);
  } else {
    cpu::routed_gemm(routed, backend, options);
  }
}

}  // namespace blockscale
