// The first kernel of a GPU product, which writes operand a to the workspace as plan/expansion.hpp lays it out.
#pragma once

#include <cuda_runtime_api.h>

#include "plan/routed_plan.hpp"

namespace blockscale::cuda {

/// Once for each device.
cudaError_t configure_expansion();

/// Expands the products one after another from `to`. The kernel that follows, by dependent launch, must wait before it
/// reads the expansion. A wide one starts only once the stream's work before this call is done.
void expand(std::span<const Product> products, const plan::Route& route, std::byte* to, cudaStream_t stream);

/// The same for experts. It leaves out the octets that no masked expert has.
void expand(const plan::RoutedPlan& plan, std::byte* to, cudaStream_t stream);

/// Where the flags of an expansion are, or null if it has none.
inline const std::uint8_t* flags_of(const std::byte* expanded, const Matrix& a, const plan::Route& route) {
  return is_mx(a.kind) ? reinterpret_cast<const std::uint8_t*>(expanded + plan::value_bytes(a, route)) : nullptr;
}

}  // namespace blockscale::cuda
