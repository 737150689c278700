// A product goes one way: validate, plan, launch.
#include "api/gemm.hpp"

#include <vector>

#include "api/hardware.hpp"
#include "cpu/cpu.hpp"
#include "cpu/parallel.hpp"
#include "plan/validate.hpp"

namespace blockscale {
namespace {

/// Makes each batch a product of its own, and leaves out those that have nothing to write.
std::vector<Product> single_products(std::span<const Group> groups) {
  std::vector<Product> products;
  products.reserve(groups.size());
  for (const Group& group : groups) {
    if (plan::is_empty(group.out.shape)) continue;
    for (std::int64_t batch = 0; batch < group.out.shape.batches; ++batch) products.push_back(product_of(group, batch));
  }
  return products;
}

}  // namespace

GroupedGemm::GroupedGemm(std::span<const Group> groups, int device, const GemmOptions& options)
    : device_(device), options_(options) {
  plan::validate_gemm(groups, options);
  backend_ = plan::choose_backend(options.backend, hardware_of(device));
  passes_.products = single_products(groups);
  if (backend_ == Backend::sm90) passes_ = plan::plan_passes(std::move(passes_.products), options);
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
  if (backend_ == Backend::sm90) return plan::describe(passes_, hardware_of(device_), options_);
  const bool vectors = backend_ == Backend::cpu && cpu::has_avx2();
  return concat(name(backend_), ": ", vectors ? "AVX2" : "plain loops", " on ", cpu::thread_count(), " threads\n");
}

void gemm(const Group& product, const Context& context, const GemmOptions& options) {
  grouped_gemm({&product, 1}, context, options);
}

std::size_t gemm_workspace(const Group& product, const Context& context, const GemmOptions& options) {
  return grouped_gemm_workspace({&product, 1}, context, options);
}

std::string explain_gemm(const Group& product, const Context& context, const GemmOptions& options) {
  return explain_grouped_gemm({&product, 1}, context, options);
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
