// Runs each pass of a product on the kernel that its route names.
#include "cuda/common/expand.hpp"
#include "cuda/common/generic.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/cuda.hpp"
#include "cuda/narrow/narrow.hpp"
#include "cuda/sm90/sm90.hpp"

namespace blockscale::cuda {

void gemm(const plan::Passes& passes, const Context& context, const GemmOptions& options) {
  const DeviceScope scope(context.device);
  auto* const stream = static_cast<cudaStream_t>(context.stream);
  const auto address = reinterpret_cast<std::uintptr_t>(context.workspace.data());
  const std::uintptr_t skipped =
      passes.workspace_bytes == 0 ? 0 : round_up(address, plan::kWorkspaceAlignment) - address;
  std::byte* const expanded = context.workspace.data() + skipped;
  for (const plan::Passes::Pass& pass : passes.passes) {
    const std::span<const Product> products = passes.products_of(pass);
    if (pass.route.expands) expand(products, pass.route, expanded, stream);
    if (pass.route.kernel == plan::Kernel::wide) {
      sm90::launch(products, pass.route, expanded, scope.hardware(), options, stream);
    } else if (pass.route.kernel == plan::Kernel::narrow) {
      narrow::launch(products, pass.route, expanded, scope.hardware(), stream);
    } else {
      for (const Product& product : products) launch_generic(product, stream);
    }
  }
}

}  // namespace blockscale::cuda
