// The product of any two operands, exact but slow.
#pragma once

#include <cuda_runtime_api.h>

#include "format/experts.hpp"

namespace blockscale::cuda {

/// Once for each device.
cudaError_t load_generic();

/// It neither gathers tokens nor gates results: a layer's 16-bit tokens always have a quicker kernel.
void launch_generic(const RoutedProduct& routed, int expected_rows, cudaStream_t stream);

}  // namespace blockscale::cuda
