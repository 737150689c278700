// The build compiles this once for each scheme, so that the kernels build side by side.
#include "cuda/sm90/kernel.cuh"

template const void* blockscale::cuda::sm90::kernel<blockscale::plan::Scheme::BLOCKSCALE_SCHEME>(bool converts);
