// A product goes one way: validate, plan, launch.
#include "api/gemm.hpp"

#include "api/batches.hpp"
#include "api/hardware.hpp"
#include "cpu/cpu.hpp"
#include "cpu/parallel.hpp"
#include "plan/validate.hpp"

namespace blockscale {

GroupedGemm::GroupedGemm(std::span<const Group> groups, int device, const GemmOptions& options)
    : device_(device), options_(options) {
  plan::validate_groups(groups, device);
  choose_plan(groups);
}

GroupedGemm::GroupedGemm(const Group& product, int device, const GemmOptions& options)
    : device_(device), options_(options) {
  plan::validate_product(product, device);
  choose_plan({&product, 1});
}

void GroupedGemm::choose_plan(std::span<const Group> groups) {
  plan::validate_options(options_);
  backend_ = plan::choose_backend(options_.backend, hardware_of(device_));
  passes_.products = single_products(groups);
  if (backend_ == Backend::sm90) passes_ = plan::plan_passes(std::move(passes_.products), options_);
}

void GroupedGemm::run(const Context& context) const {
  if (passes_.products.empty()) return;
  if (backend_ == Backend::sm90) {
    plan::validate_workspace(context, workspace_bytes(), 1);
    cuda::gemm(passes_, context, options_);
  } else if (backend_ == Backend::cpu) {
    cpu::gemm(passes_.products, options_);
  } else {
    cpu::reference_gemm(passes_.products);
  }
}

std::string GroupedGemm::explain() const {
  if (backend_ == Backend::sm90) return plan::describe(passes_, cuda::hardware_with_clusters(device_), options_);
  const bool vectors = backend_ == Backend::cpu && cpu::has_avx2();
  return concat(name(backend_), ": ", vectors ? "AVX2" : "plain loops", " on ", cpu::thread_count(), " threads\n");
}

void gemm(const Group& product, const Context& context, const GemmOptions& options) {
  GroupedGemm(product, context.device, options).run(context);
}

std::size_t gemm_workspace(const Group& product, const Context& context, const GemmOptions& options) {
  return GroupedGemm(product, context.device, options).workspace_bytes();
}

std::string explain_gemm(const Group& product, const Context& context, const GemmOptions& options) {
  return GroupedGemm(product, context.device, options).explain();
}

void grouped_gemm(std::span<const Group> groups, const Context& context, const GemmOptions& options) {
  GroupedGemm(groups, context.device, options).run(context);
}

std::size_t grouped_gemm_workspace(std::span<const Group> groups, const Context& context, const GemmOptions& options) {
  return GroupedGemm(groups, context.device, options).workspace_bytes();
}

std::string explain_grouped_gemm(std::span<const Group> groups, const Context& context, const GemmOptions& options) {
  return GroupedGemm(groups, context.device, options).explain();
}

}  // namespace blockscale
