// The build compiles this once for each scheme that has a loop of its own, so that the kernels build side by side.
#include "cuda/sm80/kernel.cuh"

namespace blockscale::cuda::sm80 {

template const void* kernel<plan::Scheme::BLOCKSCALE_SCHEME>(const plan::Route& route, int tokens);

}  // namespace blockscale::cuda::sm80
