// Runs the passes of format/sweeps.hpp on any GPU. A thread takes a run.
#include <bit>

#include "cuda/common/runtime.hpp"
#include "cuda/common/sweep.hpp"
#include "cuda/cuda.hpp"

namespace blockscale::cuda {
namespace {

constexpr unsigned kThreads = 256;

/// x goes along a row, y over rows and z over batches.
template <class Pass>
__global__ __launch_bounds__(kThreads) void sweep_runs(const __grid_constant__ Pass pass, RunExtent extent) {
  for (std::int64_t batch = blockIdx.z; batch < extent.batches; batch += gridDim.z) {
    for (int row = blockIdx.y * blockDim.y + threadIdx.y; row < extent.rows; row += gridDim.y * blockDim.y) {
      for (int run = blockIdx.x * blockDim.x + threadIdx.x; run < extent.runs; run += gridDim.x * blockDim.x) {
        pass(batch, row, run);
      }
    }
  }
}

/// A power of two along a row, so that short rows share a warp.
dim3 threads_for(const RunExtent& extent) {
  const unsigned along_row = std::min(std::bit_ceil(static_cast<unsigned>(extent.runs)), 32U);
  return {along_row, kThreads / along_row};
}

/// Enough thread blocks to fill any GPU several times; each then loops.
dim3 grid_for(const RunExtent& extent, const dim3& threads) {
  constexpr std::int64_t kEnough = 8192;
  const auto part = [](std::int64_t wanted, std::int64_t most) {
    return static_cast<unsigned>(std::min(wanted, most));
  };
  const unsigned x = part(ceil_div(extent.runs, threads.x), kEnough);
  const unsigned y = part(ceil_div(extent.rows, threads.y), kEnough / x);
  return {x, y, part(extent.batches, kEnough / x / y)};
}

template <class... Passes>
void load_each(std::type_identity<std::variant<Passes...>> /*passes*/) {
  cudaFuncAttributes unused{};
  (cudaFuncGetAttributes(&unused, sweep_runs<Passes>), ...);
}

}  // namespace

void load_sweeps() { load_each(std::type_identity<Sweep>{}); }

void sweep(const Sweep& any, const Context& context) {
  const DeviceScope scope(context.device);
  std::visit(
      [&]<class Pass>(const Pass& pass) {
        const RunExtent extent = pass.extent();
        if (extent.batches == 0 || extent.rows == 0 || extent.runs == 0) return;
        const dim3 threads = threads_for(extent);
        sweep_runs<Pass>
            <<<grid_for(extent, threads), threads, 0, static_cast<cudaStream_t>(context.stream)>>>(pass, extent);
      },
      any);
  check(cudaGetLastError(), "launching a conversion");
}

}  // namespace blockscale::cuda
