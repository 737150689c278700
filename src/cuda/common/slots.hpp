// The kernels behind cuda::sort_slots and cuda::combine_slots.
#pragma once

#include <cuda_runtime_api.h>

namespace blockscale::cuda {

/// Once for each device.
cudaError_t load_slot_kernels();

}  // namespace blockscale::cuda
