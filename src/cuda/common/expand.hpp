// The first kernel of a GPU product, which writes operand a to the workspace as plan/expansion.hpp lays it out.
#pragma once

#include <cuda_runtime_api.h>

#include "blockscale/gemm.hpp"

namespace blockscale::cuda {

/// Once for each device.
cudaError_t configure_expansion();

/// Expands the groups one after another from `to`. A kernel that is launched next, with dependent launch, starts only
/// once the stream's work before this call is done, and must wait before it reads the expansion.
void expand(std::span<const Group> groups, std::byte* to, cudaStream_t stream);

}  // namespace blockscale::cuda
