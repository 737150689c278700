// A product for experts.
#include "api/hardware.hpp"
#include "api/moe.hpp"
#include "api/routed.hpp"
#include "plan/validate.hpp"
#include "plan/validate_moe.hpp"

namespace blockscale {

MoeGemm::MoeGemm(const Group& product, const Routing& routing, const Context& context, const GemmOptions& options)
    : product_(product), routing_(routing), options_(options) {
  plan::validate_routed(product, routing, context.device);
  plan::validate_options(options);
  plan::validate_invariance(product, options);
  backend_ = backend_for(options.backend, context);
  const std::int64_t experts = product.b.shape.batches;
  is_empty_ = experts == 0 || plan::is_empty(plan::shape_of_result(product));
  if (is_empty_) return;
  if (needs_staging(product)) {
    // Rows that no expert has must not alter a scale.
    const std::int32_t* const used_rows = routing.counts != nullptr ? routing.counts : routing.offsets + experts - 1;
    workspace_bytes_ = staging_.emplace(std::span(&product, 1), used_rows).workspace_bytes();
  }
  workspace_bytes_ +=
      routed_workspace(routed_product(staging_ ? staging_->planned()[0] : product, routing), backend_, options);
}

void MoeGemm::run(const Context& context) const {
  plan::validate_workspace(context, workspace_bytes_, 1);
  if (is_empty_) return;
  Context rest = context;
  const RoutedProduct routed = routed_product(staging_ ? staging_->run(rest)[0] : product_, routing_);
  run_routed(routed, backend_, options_, rest);
}

void moe_gemm(const Group& product, const Routing& routing, const Context& context, const GemmOptions& options) {
  MoeGemm(product, routing, context, options).run(context);
}

std::size_t moe_gemm_workspace(const Group& product, const Routing& routing, const Context& context,
                               const GemmOptions& options) {
  return MoeGemm(product, routing, context, options).workspace_bytes();
}

}  // namespace blockscale
