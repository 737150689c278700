// A product goes one way: validate, plan, launch.
#include "api/gemm.hpp"

#include "api/batches.hpp"
#include "api/sweep.hpp"
#include "cpu/parallel.hpp"
#include "plan/validate_quantize.hpp"

namespace blockscale {
namespace {

/// What is left to do for a quantized result that has no elements.
std::optional<CopyGlobalScale> scale_of_empty_result(const Group& group) {
  const std::optional<QuantizedResult>& result = group.quantized_out;
  if (!result || !plan::is_empty(result->out.shape)) return std::nullopt;
  return CopyGlobalScale{result->given, result->out, result->global_scale == GlobalScaleMode::inverse};
}

}  // namespace

GroupedGemm::GroupedGemm(std::span<const Group> groups, const Context& context, const GemmOptions& options)
    : device_(context.device), options_(options) {
  plan::validate_groups(groups, device_);
  choose_plan(groups, context);
}

GroupedGemm::GroupedGemm(const Group& product, const Context& context, const GemmOptions& options)
    : device_(context.device), options_(options) {
  plan::validate_product(product, device_);
  choose_plan({&product, 1}, context);
}

void GroupedGemm::choose_plan(std::span<const Group> groups, const Context& context) {
  plan::validate_options(options_);
  for (const Group& group : groups) {
    plan::validate_invariance(group, options_);
    if (const auto copy = scale_of_empty_result(group)) empty_results_.push_back(*copy);
  }
  backend_ = backend_for(options_.backend, context);
  if (std::ranges::none_of(groups, needs_staging)) {
    passes_ = passes_of(groups);
  } else if (std::optional<plan::Passes> fused = quantizing_pass(groups)) {
    passes_ = std::move(*fused);
  } else {
    passes_ = passes_of(staging_.emplace(groups).planned());
  }
}

std::optional<plan::Passes> GroupedGemm::quantizing_pass(std::span<const Group> groups) const {
  if (backend_ != Backend::sm90 || groups.size() != 1) return std::nullopt;
  const std::optional<Quantization>& quantization = groups[0].quantize_a;
  if (!quantization || plan::has_global_scale(*quantization)) return std::nullopt;
  return plan::plan_quantizing_pass(single_products(groups), Input::of(groups[0].input), quantization->format,
                                    resolved(quantization->rule, quantization->format), options_);
}

plan::Passes GroupedGemm::passes_of(std::span<const Group> groups) const {
  if (plan::runs_on_gpu(backend_))
    return plan::plan_passes(single_products(groups), backend_, hardware_of(device_), options_);
  plan::Passes passes;
  passes.products = single_products(groups);
  return passes;
}

void GroupedGemm::run(const Context& context) const {
  plan::validate_workspace(context, workspace_bytes(), 1);
  for (const CopyGlobalScale& copy : empty_results_) sweep(copy, context);
  if (!staging_) return launch(passes_, context);
  Context rest = context;
  const std::vector<Group> staged = staging_->run(rest);
  launch(passes_of(staged), rest);
}

void GroupedGemm::launch(const plan::Passes& passes, const Context& context) const {
  if (passes.products.empty()) return;
  if (plan::runs_on_gpu(backend_)) {
    cuda::gemm(passes, context, options_);
  } else if (backend_ == Backend::cpu) {
    cpu::gemm(passes.products, options_);
  } else {
    cpu::reference_gemm(passes.products);
  }
}

std::string GroupedGemm::explain() const {
  const std::string first = staging_ ? staging_->explain() : "";
  if (plan::runs_on_gpu(backend_))
    return first + plan::describe(passes_, backend_, cuda::hardware_with_clusters(device_), options_);
  const bool vectors = backend_ == Backend::cpu && cpu::has_avx2();
  return concat(first, name(backend_), ": ", vectors ? "AVX2" : "plain loops", " on ", cpu::thread_count(),
                " threads\n");
}

void gemm(const Group& product, const Context& context, const GemmOptions& options) {
  GroupedGemm(product, context, options).run(context);
}

std::size_t gemm_workspace(const Group& product, const Context& context, const GemmOptions& options) {
  return GroupedGemm(product, context, options).ample_workspace_bytes();
}

std::string explain_gemm(const Group& product, const Context& context, const GemmOptions& options) {
  return GroupedGemm(product, context, options).explain();
}

void grouped_gemm(std::span<const Group> groups, const Context& context, const GemmOptions& options) {
  GroupedGemm(groups, context, options).run(context);
}

std::size_t grouped_gemm_workspace(std::span<const Group> groups, const Context& context, const GemmOptions& options) {
  return GroupedGemm(groups, context, options).ample_workspace_bytes();
}

std::string explain_grouped_gemm(std::span<const Group> groups, const Context& context, const GemmOptions& options) {
  return GroupedGemm(groups, context, options).explain();
}

}  // namespace blockscale
