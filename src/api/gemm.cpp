// A product goes one way: validate, plan, launch.
#include "api/gemm.hpp"

#include <vector>

#include "api/hardware.hpp"
#include "cpu/cpu.hpp"
#include "cpu/parallel.hpp"
#include "plan/sm90_plan.hpp"
#include "plan/validate.hpp"

namespace blockscale {
namespace {

template <class T>
void select_batch(Strided<T>& rows, std::int64_t batch) {
  if (rows.data != nullptr) rows.data += batch * rows.batch_stride;
}

void select_batch(QuantizedView& q, std::int64_t batch) {
  q.shape.batches = 1;
  select_batch(q.codes, batch);
  select_batch(q.scales, batch);
  select_batch(q.global_scale.array, batch);
}

/// Makes each batch a group of its own, and leaves out those that have nothing to write.
std::vector<Group> single_matrices(std::span<const Group> groups) {
  std::vector<Group> matrices;
  matrices.reserve(groups.size());
  for (const Group& group : groups) {
    if (plan::is_empty(group.out.shape)) continue;
    for (std::int64_t batch = 0; batch < group.out.shape.batches; ++batch) {
      auto& [a, b, out, alpha] = matrices.emplace_back(group);
      select_batch(a, batch);
      select_batch(b, batch);
      select_batch(alpha.array, batch);
      out.shape.batches = 1;
      out.data = static_cast<std::byte*>(out.data) + batch * out.batch_stride * element_bytes(out.dtype);
    }
  }
  return matrices;
}

bool uses_avx2(Backend backend) { return backend == Backend::cpu && cpu::has_avx2(); }

template <class Visit>
void for_each_pass(const plan::Passes& passes, Visit visit) {
  std::size_t begin = 0;
  for (const std::size_t end : passes.ends) {
    visit(std::span(passes.groups).subspan(begin, end - begin));
    begin = end;
  }
}

}  // namespace

GroupedGemm::GroupedGemm(std::span<const Group> groups, int device, const GemmOptions& options)
    : device_(device), tile_(options.tile) {
  plan::validate_gemm(groups, options);
  backend_ = plan::choose_backend(options.backend, hardware_of(device));
  passes_.groups = single_matrices(groups);
  if (backend_ == Backend::sm90) passes_ = plan::plan_passes(std::move(passes_.groups));
}

void GroupedGemm::run(const Context& context) const {
  if (passes_.groups.empty()) return;
  if (backend_ == Backend::sm90) {
    plan::validate_workspace(context, workspace_bytes(), 1);
    const auto address = reinterpret_cast<std::uintptr_t>(context.workspace.data());
    std::byte* const expanded = context.workspace.data() + (round_up(address, plan::kWorkspaceAlignment) - address);
    for_each_pass(passes_, [&](std::span<const Group> pass) { cuda::sm90_gemm(pass, expanded, context, tile_); });
  } else if (uses_avx2(backend_)) {
    cpu::avx2_gemm(passes_.groups);
  } else {
    cpu::reference_gemm(passes_.groups);
  }
}

std::string GroupedGemm::explain() const {
  if (backend_ != Backend::sm90) {
    return concat(name(backend_), ": ", uses_avx2(backend_) ? "AVX2" : "plain loops", " on ", cpu::thread_count(),
                  " threads\n");
  }
  std::string text;
  for_each_pass(passes_, [&](std::span<const Group> pass) {
    plan::sm90::for_each_launch(pass, hardware_of(device_).multiprocessors, tile_,
                                [&](auto launched, const auto& plan) { text += plan::sm90::describe(plan, launched); });
  });
  return text;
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
