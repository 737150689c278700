// The kernels behind cuda::sweep.
#pragma once

namespace blockscale::cuda {

/// Loads them on the current device. A failure is left for cudaGetLastError.
void load_sweeps();

}  // namespace blockscale::cuda
