#include "cuda/blackwell/parts.hpp"
#include "cuda/common/endings.cuh"
#include "cuda/common/runtime.hpp"

namespace blockscale::cuda::blackwell {
namespace {

constexpr int kThreads = 256;

/// x goes over a group's rows in stretches of 32 columns, a warp each, and y over the groups.
__global__ __launch_bounds__(kThreads) void add_parts_kernel(const __grid_constant__ Parts parts) {
  const Parts::Group& group = parts.groups[blockIdx.y];
  const auto stretch = static_cast<int>((blockIdx.x * kThreads + threadIdx.x) / 32);
  const int m = stretch / ceil_div(group.n, 32);
  const int first = stretch % ceil_div(group.n, 32) * 32;
  const int own = first + static_cast<int>(threadIdx.x % 32);
  const int n = min(own, group.n - 1);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (m >= group.m) return;
  float sum = 0;
#pragma unroll 4
  for (int part = 0; part < parts.count; ++part) sum += group.sums[(part * group.m + m) * group.n + n];
  store_columns(group.epilogue, m, first, own == n, sum, group.epilogue.column(n), group.epilogue.row(m));
}

}  // namespace

cudaError_t load_add_parts() {
  cudaFuncAttributes unused{};
  return cudaFuncGetAttributes(&unused, add_parts_kernel);
}

void add_parts(const Parts& parts, cudaStream_t stream) {
  int threads = 0;
  for (const Parts::Group& group : std::span(parts.groups).first(parts.group_count)) {
    threads = std::max(threads, group.m * round_up(group.n, 32));
  }
  launch_dependent(reinterpret_cast<const void*>(add_parts_kernel),
                   {dim3(ceil_div(threads, kThreads), parts.group_count), dim3(kThreads), 0}, KernelArgument(parts),
                   stream);
}

}  // namespace blockscale::cuda::blackwell
