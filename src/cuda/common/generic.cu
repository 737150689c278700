// Sums in FP64, which holds every element with its scale. A thread has 4 by 4 elements of a square tile.
#include <array>

#include "cuda/common/endings.cuh"
#include "cuda/common/generic.hpp"
#include "cuda/common/runtime.hpp"

namespace blockscale::cuda {
namespace {

constexpr int kSide = 16;  // of the threads, and the depth of a step along K
constexpr int kEach = 4;
constexpr int kTile = kSide * kEach;
constexpr int kThreads = kSide * kSide;
constexpr int kMostBlocks = 65535;  // along y and z

using Panel = std::array<std::array<double, kSide + 1>, kTile>;
using TileSums = std::array<std::array<float, kTile>, kTile>;

__device__ void fill(Panel& panel, const Matrix& x, Rows rows, int k) {
#pragma unroll 1
  for (int r = static_cast<int>(threadIdx.x / kSide); r < kTile; r += kSide) {
    panel[r][threadIdx.x % kSide] = r < rows.count && k < x.cols ? x.value(rows.first + r, k) : 0;
  }
}

__device__ void sum_tile(const Product& product, Rows tokens, Rows weights, TileSums& into) {
  __shared__ Panel a;
  __shared__ Panel b;
  const int x = static_cast<int>(threadIdx.x % kSide);
  const int y = static_cast<int>(threadIdx.x / kSide);
  std::array<double, std::size_t{kEach} * kEach> sums{};
  for (int k = 0; k < product.a.cols; k += kSide) {
    fill(a, product.a, tokens, k + x);
    fill(b, product.b, weights, k + x);
    __syncthreads();
    for (int j = 0; j < kSide; ++j) {
#pragma unroll
      for (int i = 0; i < kEach * kEach; ++i) {
        sums[i] = fma(a[y + i / kEach * kSide][j], b[x + i % kEach * kSide][j], sums[i]);
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kEach * kEach; ++i) {
    into[y + i / kEach * kSide][x + i % kEach * kSide] = static_cast<float>(sums[i]);
  }
}

__device__ void store_tile(const Epilogue& epilogue, Rows tokens, Rows weights, const TileSums& sums) {
  const int n = static_cast<int>(threadIdx.x % kTile);
  const ColumnTerms column = epilogue.column(weights.first + min(n, weights.count - 1));
#pragma unroll 1
  for (int m = static_cast<int>(threadIdx.x / kTile); m < tokens.count; m += kThreads / kTile) {
    store_columns(epilogue, tokens.first + m, weights.first + n / 32 * 32, n < weights.count, sums[m][n], column,
                  epilogue.row(tokens.first + m));
  }
}

/// x goes over the tiles along N, y over those along M and z over the experts.
__global__ __launch_bounds__(kThreads, 1) void generic_gemm(const __grid_constant__ RoutedProduct routed) {
  __shared__ TileSums sums;
  const Experts& experts = routed.experts;
  const auto first_n = static_cast<int>(blockIdx.x * kTile);
  const Rows weights{first_n, min(kTile, routed.product.b.rows - first_n)};
  for (int expert = static_cast<int>(blockIdx.z); expert < experts.count; expert += static_cast<int>(gridDim.z)) {
    const Product product = part_of(routed.product, experts, expert);
    const Rows rows = experts.sizes == nullptr ? Rows{0, product.a.rows} : experts.rows_of(expert, product.a.rows);
    for (int m = static_cast<int>(blockIdx.y) * kTile; m < rows.count; m += static_cast<int>(gridDim.y) * kTile) {
      const Rows tokens{rows.first + m, min(kTile, rows.count - m)};
      sum_tile(product, tokens, weights, sums);
      __syncthreads();
      store_tile(product.epilogue, tokens, weights, sums);
      __syncthreads();
    }
  }
}

}  // namespace

cudaError_t load_generic() {
  cudaFuncAttributes unused{};
  return cudaFuncGetAttributes(&unused, generic_gemm);
}

void launch_generic(const RoutedProduct& routed, int expected_rows, cudaStream_t stream) {
  const dim3 grid(ceil_div(routed.product.b.rows, kTile), std::min(ceil_div(expected_rows, kTile), +kMostBlocks),
                  std::min(routed.experts.count, +kMostBlocks));
  generic_gemm<<<grid, kThreads, 0, stream>>>(routed);
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace blockscale::cuda
