// Sums in FP64, which holds every element with its scale. A thread has 4 by 4 elements of a square tile.
#include <array>

#include "cuda/common/generic.hpp"
#include "cuda/common/runtime.hpp"

namespace blockscale::cuda {
namespace {

constexpr int kSide = 16;  // of the threads, and the depth of a step along K
constexpr int kEach = 4;
constexpr int kTile = kSide * kEach;

using Panel = std::array<std::array<double, kSide + 1>, kTile>;

__device__ void fill(Panel& panel, const Matrix& x, int first_row, int k) {
#pragma unroll 1
  for (int r = static_cast<int>(threadIdx.y); r < kTile; r += kSide) {
    panel[r][threadIdx.x] = first_row + r < x.rows && k < x.cols ? x.value(first_row + r, k) : 0;
  }
}

__global__ __launch_bounds__(kSide* kSide) void generic_gemm(const __grid_constant__ Product product) {
  __shared__ Panel a;
  __shared__ Panel b;
  const unsigned across = ceil_div(product.b.rows, kTile);
  const auto first_m = static_cast<int>(blockIdx.x / across * kTile);
  const auto first_n = static_cast<int>(blockIdx.x % across * kTile);
  std::array<double, std::size_t{kEach} * kEach> sums{};
  for (int k = 0; k < product.a.cols; k += kSide) {
    fill(a, product.a, first_m, k + static_cast<int>(threadIdx.x));
    fill(b, product.b, first_n, k + static_cast<int>(threadIdx.x));
    __syncthreads();
    for (int j = 0; j < kSide; ++j) {
#pragma unroll
      for (int i = 0; i < kEach * kEach; ++i) {
        sums[i] = fma(a[threadIdx.y + i / kEach * kSide][j], b[threadIdx.x + i % kEach * kSide][j], sums[i]);
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kEach * kEach; ++i) {
    const int m = first_m + static_cast<int>(threadIdx.y) + i / kEach * kSide;
    const int n = first_n + static_cast<int>(threadIdx.x) + i % kEach * kSide;
    if (m < product.a.rows && n < product.b.rows) product.epilogue.store(m, n, static_cast<float>(sums[i]));
  }
}

}  // namespace

cudaError_t load_generic() {
  cudaFuncAttributes unused{};
  return cudaFuncGetAttributes(&unused, generic_gemm);
}

void launch_generic(const Product& product, cudaStream_t stream) {
  const unsigned tiles = ceil_div(product.a.rows, kTile) * ceil_div(product.b.rows, kTile);
  generic_gemm<<<tiles, dim3(kSide, kSide), 0, stream>>>(product);
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace blockscale::cuda
