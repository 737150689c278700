// The products on Blackwell's block-scaled instructions. The two kernels take the same arguments.
#pragma once

#include "cuda/blackwell/operands.hpp"
#include "cuda/blackwell/platform.hpp"
#include "plan/blackwell_plan.hpp"
#include "plan/routed_plan.hpp"

namespace blockscale::cuda::blackwell {

using namespace plan::blackwell;
using plan::Mma;

/// Those that store, then one that copies codes and those that copy scales. On sm100 one more multiplies.
constexpr int warps_of(Backend backend) {
  return limits_of(backend).storing_warps + 1 + kScaleWarps + (backend == Backend::sm100 ? 1 : 0);
}

constexpr isa::MmaKind kind_of(Mma mma) {
  return mma == Mma::nvfp4 ? isa::MmaKind::mxf4nvf4 : mma == Mma::mxfp4 ? isa::MmaKind::mxf4 : isa::MmaKind::mxf8f6f4;
}

constexpr isa::Element element_of(Kind kind) {
  if (kind == Kind::mxfp6_e2m3) return isa::Element::e2m3;
  if (kind == Kind::mxfp6_e3m2) return isa::Element::e3m2;
  return kind == Kind::nvfp4 || kind == Kind::mxfp4 ? isa::Element::e2m1 : isa::Element::e4m3;
}

struct GroupParams {
  TensorMap tokens;
  TensorMap weights;
  Product
      product;  ///< If K is cut, its epilogue stores bare sums, with each part's rows after those of the one before.
};

struct Params {
  Mma mma;
  Experts experts = Experts::none();  ///< If there are any, they share the first group.
  Plan plan;
  std::array<GroupParams, plan::kMaxGroups> groups;
};

const void* sm100_kernel();
const void* sm120_kernel();

/// Once for each device.
cudaError_t load_kernels(Backend backend);

/// Runs one pass.
void launch(std::span<const Product> products, plan::Native native, std::byte* workspace,
            const plan::Hardware& hardware, const GemmOptions& options, cudaStream_t stream);

void launch(const plan::RoutedPlan& plan, const plan::Hardware& hardware, cudaStream_t stream);

}  // namespace blockscale::cuda::blackwell
