// The build compiles this once for each scheme that has these kernels, so that the kernels build side by side.
#include "cuda/converting/kernel.cuh"

namespace blockscale::cuda::sm80 {

template const void* converting_kernel<plan::Scheme::BLOCKSCALE_SCHEME>(plan::Conversion conversion);

}  // namespace blockscale::cuda::sm80
