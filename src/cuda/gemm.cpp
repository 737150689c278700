// Runs each pass of a product on the kernel that its route names.
#include "cuda/blackwell/blackwell.hpp"
#include "cuda/built.hpp"
#include "cuda/common/expand.hpp"
#include "cuda/common/generic.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/cuda.hpp"
#include "cuda/sm80/sm80.hpp"
#include "cuda/sm90/sm90.hpp"

namespace blockscale::cuda {
namespace {

std::byte* place_of_expansion(const Context& context, std::size_t needed) {
  const auto address = reinterpret_cast<std::uintptr_t>(context.workspace.data());
  return context.workspace.data() + (needed == 0 ? 0 : round_up(address, plan::kWorkspaceAlignment) - address);
}

}  // namespace

void gemm(const plan::Passes& passes, const Context& context, const GemmOptions& options) {
  const DeviceScope scope(context.device);
  run_passes(passes, context, scope.hardware(), options);
}

void run_passes(const plan::Passes& passes, const Context& context, const plan::Hardware& hardware,
                const GemmOptions& options) {
  auto* const stream = static_cast<cudaStream_t>(context.stream);
  std::byte* const expanded = place_of_expansion(context, passes.workspace_bytes);
  for (const plan::Passes::Pass& pass : passes.passes) {
    const std::span<const Product> products = passes.products_of(pass);
    if (pass.route.expands) expand(products, pass.route, expanded, stream);
    if (pass.route.kernel == plan::Kernel::wide) {
      if constexpr (is_built(Backend::sm90))
        sm90::launch(products, pass.route, expanded, passes.quantizing, hardware, options, stream);
    } else if (pass.route.kernel == plan::Kernel::native) {
      blackwell::launch(products, pass.route.native, expanded, hardware, options, stream);
    } else if (pass.route.kernel != plan::Kernel::generic) {
      sm80::launch(products, pass.route, expanded, passes.quantizing, hardware, stream);
    } else {
      for (const Product& product : products) launch_generic({product, Experts::none()}, product.a.rows, stream);
    }
  }
}

void routed_gemm(const plan::RoutedPlan& plan, const Context& context) {
  const DeviceScope scope(context.device);
  auto* const stream = static_cast<cudaStream_t>(context.stream);
  std::byte* const expanded = place_of_expansion(context, plan.workspace_bytes);
  if (plan.route.expands) expand(plan, expanded, stream);
  if (plan.route.kernel == plan::Kernel::wide) {
    if constexpr (is_built(Backend::sm90)) sm90::launch(plan, expanded, scope.hardware(), stream);
  } else if (plan.route.kernel == plan::Kernel::native) {
    blackwell::launch(plan, scope.hardware(), stream);
  } else if (plan.route.kernel != plan::Kernel::generic) {
    sm80::launch(plan, expanded, scope.hardware(), stream);
  } else {
    launch_generic(plan.routed, plan.expected_rows, stream);
  }
}

}  // namespace blockscale::cuda
