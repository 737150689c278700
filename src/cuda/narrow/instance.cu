// The build compiles this once for each scheme that has a loop of its own, so that the kernels build side by side.
#include "cuda/narrow/kernel.cuh"

namespace blockscale::cuda::narrow {

template const void* kernel<plan::Scheme::BLOCKSCALE_SCHEME>(bool splits, int octets);

}  // namespace blockscale::cuda::narrow
