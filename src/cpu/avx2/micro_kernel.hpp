// The blocked kernel's inner loop: a few rows of a by a panel of b, with the sums in registers.
#pragma once

#include <array>

#include "cpu/avx2/kernels.hpp"
#include "cpu/avx2/simd.hpp"

namespace blockscale::cpu::avx2 {

inline constexpr int kMicroRows = 6;  // 12 sums, 2 weights and a broadcast fill the 16 registers
inline constexpr int kDepth = 256;

/// Adds rows[row * kDepth + k] * panel[k * kPanel + column] to the sums, for each k below `depth`.
template <int Rows>
BLOCKSCALE_AVX2 void micro_kernel(const float* rows, const float* panel, int depth, float* sums) {
  std::array<Run, Rows> held;
#pragma GCC unroll 6
  for (std::int64_t r = 0; r < Rows; ++r) {
    held[r] = {_mm256_load_ps(sums + r * kSumStride), _mm256_load_ps(sums + r * kSumStride + kLanes)};
  }
#pragma GCC unroll 4
  for (std::int64_t k = 0; k < depth; ++k) {
    const Run weights{_mm256_load_ps(panel + k * kPanel), _mm256_load_ps(panel + k * kPanel + kLanes)};
#pragma GCC unroll 6
    for (std::int64_t r = 0; r < Rows; ++r) {
      const __m256 value = _mm256_set1_ps(rows[r * kDepth + k]);
      held[r].low = _mm256_fmadd_ps(value, weights.low, held[r].low);
      held[r].high = _mm256_fmadd_ps(value, weights.high, held[r].high);
    }
  }
#pragma GCC unroll 6
  for (std::int64_t r = 0; r < Rows; ++r) {
    _mm256_store_ps(sums + r * kSumStride, held[r].low);
    _mm256_store_ps(sums + r * kSumStride + kLanes, held[r].high);
  }
}

/// By the number of rows, less one.
inline constexpr std::array kMicroKernels{micro_kernel<1>, micro_kernel<2>, micro_kernel<3>,
                                          micro_kernel<4>, micro_kernel<5>, micro_kernel<kMicroRows>};

}  // namespace blockscale::cpu::avx2
