// Turns products into the native kernels' arguments.
#include "cuda/blackwell/blackwell.hpp"
#include "cuda/blackwell/parts.hpp"
#include "cuda/built.hpp"

namespace blockscale::cuda::blackwell {
namespace {

const void* kernel_of(Backend backend) {
  if constexpr (is_built(Backend::sm100)) {
    if (backend == Backend::sm100) return sm100_kernel();
  }
  if constexpr (is_built(Backend::sm120)) {
    if (backend == Backend::sm120) return sm120_kernel();
  }
  return nullptr;
}

void describe(Params& params, std::size_t index, const Product& product) {
  const auto describe_codes = [&](TensorMap& map, const Matrix& x, const MatrixSteps& steps, int rows) {
    encode(map, plan::codes_of(x, params.experts.count, steps.codes),
           {row_bytes_of(params.mma), rows, true, is_padded(x, params.mma) ? x.bits : 0});
  };
  GroupParams& group = params.groups[index];
  group.product = product;
  describe_codes(group.tokens, product.a, params.experts.a, params.plan.tilings[index].tokens);
  describe_codes(group.weights, product.b, params.experts.b, kTileRows);
}

/// Stores FP32 sums as they are.
Epilogue bare_epilogue(void* out, std::int64_t stride) {
  constexpr Values kOne{nullptr, 0, 1.0F, DType::float32};
  return {out, stride, DType::float32, kOne, kOne, kOne, {nullptr, 0, -0.0F, DType::float32}, kOne, Ending::plain,
          {},  {}};
}

void run(const Params& params, Backend backend, cudaStream_t stream) {
  launch_dependent(
      kernel_of(backend),
      {dim3(params.plan.schedule.block_count), dim3(32 * warps_of(backend)), limits_of(backend).shared_bytes},
      KernelArgument(params), stream);
}

}  // namespace

cudaError_t load_kernels(Backend backend) {
  const cudaError_t status = cudaFuncSetAttribute(kernel_of(backend), cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                  limits_of(backend).shared_bytes);
  return status == cudaSuccess ? load_add_parts() : status;
}

void launch(std::span<const Product> products, plan::Native native, std::byte* workspace,
            const plan::Hardware& hardware, const GemmOptions& options, cudaStream_t stream) {
  plan::for_each_share(products, [&](std::span<const Product> launched) {
    Params params;
    params.mma = native.mma;
    params.plan = make_plan(launched, native, hardware, options);
    for (std::size_t g = 0; g < launched.size(); ++g) describe(params, g, launched[g]);
    const int parts = params.plan.parts;
    if (parts == 1) return run(params, native.backend, stream);

    Parts cut{parts, static_cast<int>(launched.size()), {}};
    std::byte* next = workspace;
    for (std::size_t g = 0; g < launched.size(); ++g) {
      const Product& product = launched[g];
      params.groups[g].product.epilogue = bare_epilogue(next, product.b.rows);
      cut.groups[g] = {reinterpret_cast<const float*>(next), product.a.rows, product.b.rows, product.epilogue};
      next += part_bytes(product, parts);
    }
    run(params, native.backend, stream);
    add_parts(cut, stream);
  });
}

void launch(const plan::RoutedPlan& plan, const plan::Hardware& hardware, cudaStream_t stream) {
  Params params;
  params.mma = plan.route.native.mma;
  params.experts = plan.routed.experts;
  params.plan = make_plan(plan.routed, plan.route.native, plan.expected_rows, plan.most_tokens, hardware);
  describe(params, 0, plan.routed.product);
  run(params, plan.route.native.backend, stream);
}

}  // namespace blockscale::cuda::blackwell
