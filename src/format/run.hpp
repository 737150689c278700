// A run is 16 adjacent elements of a row. Every format's K, and every block, is a whole number of runs.
#pragma once

#include <array>
#include <cmath>
#include <limits>

#include "format/dense.hpp"

namespace blockscale {

inline constexpr int kRunLength = 16;

using RunValues = std::array<float, kRunLength>;

/// A run as it lies in memory.
template <class Dense>
using RunBits = std::array<typename Dense::Bits, kRunLength>;
using RunPairs = std::array<std::uint32_t, kRunLength / 2>;  ///< The same, for 16-bit values.

template <class Dense>
BLOCKSCALE_INLINE RunValues widen_run(const RunBits<Dense>& bits) {
  RunValues values;
  if constexpr (std::is_same_v<Dense, BFloat16>) {  // a GPU would spend a second instruction on parting each pair
    for (int i = 0; const std::uint32_t pair : bits_as<RunPairs>(bits)) {
      values[i++] = bits_as<float>(pair << 16);
      values[i++] = bits_as<float>(pair & 0xFFFF0000);
    }
  } else {
    for (int i = 0; i < kRunLength; ++i) values[i] = Dense::widen(bits[i]);
  }
  return values;
}

BLOCKSCALE_INLINE bool is_finite(float x) { return std::fabs(x) <= std::numeric_limits<float>::max(); }

/// The larger magnitude, or NaN if either is.
BLOCKSCALE_INLINE float larger_magnitude(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
  return a;
#else
  return bits_as<float>(std::max(magnitude_bits(a), magnitude_bits(b)));
#endif
}

#if __CUDA_ARCH__ >= 860
/// The same for two pairs of 16-bit values. The results' signs are junk.
template <class Dense>
__device__ __forceinline__ std::uint32_t larger_magnitudes(std::uint32_t a, std::uint32_t b) {
  if constexpr (std::is_same_v<Dense, Float16>) {  // NOLINT(bugprone-branch-clone): the instructions differ
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}
#endif

/// The largest magnitude, or NaN if there is one.
template <class Dense>
BLOCKSCALE_INLINE float run_amax(const RunBits<Dense>& bits) {
#if __CUDA_ARCH__ >= 860
  if constexpr (sizeof(typename Dense::Bits) == 2) {
    const auto pairs = bits_as<RunPairs>(bits);
    std::uint32_t largest = pairs[0];
    for (std::size_t i = 1; i < pairs.size(); ++i) largest = larger_magnitudes<Dense>(largest, pairs[i]);
    return larger_magnitude(Dense::widen(largest & 0xFFFF), Dense::widen(largest >> 16));
  }
#endif
  float amax = Dense::widen(bits[0]);
  for (int i = 1; i < kRunLength; ++i) amax = larger_magnitude(amax, Dense::widen(bits[i]));
  return amax;
}

/// The largest finite magnitude.
template <class Dense>
BLOCKSCALE_INLINE float finite_amax(const RunBits<Dense>& bits) {
  float amax = run_amax<Dense>(bits);
  if (is_finite(amax)) [[likely]]
    return amax;
  amax = 0;
  for (const float value : widen_run<Dense>(bits)) amax = larger_magnitude(amax, is_finite(value) ? value : 0);
  return amax;
}

/// Zeros stay zeros, even if the factor has overflowed.
BLOCKSCALE_INLINE RunValues multiply_run(RunValues x, float factor) {
  if (is_finite(factor)) [[likely]] {
    for (float& value : x) value *= factor;
  } else {
    for (float& value : x) value = value == 0 ? value : value * factor;
  }
  return x;
}

/// The same for a division, with every zero made +0. No value's magnitude is above `amax`.
BLOCKSCALE_INLINE RunValues divide_run(RunValues x, float divisor, [[maybe_unused]] float amax) {
#ifdef __CUDA_ARCH__
  // One correction of the product with a rounded reciprocal gives the rounded quotient, if no step leaves the normal
  // range. Lifting keeps subnormals in it. Their quotients are rounded twice, but are zero only if they should be.
  if (divisor >= 0x1p-40F && larger_magnitude(divisor, amax) <= 0x1p32F) [[likely]] {
    const float reciprocal = 1.0F / divisor;
    for (float& value : x) {
      const float lifted = value * 0x1p48F;
      const float near = lifted * reciprocal;
      value = fmaf(fmaf(-near, divisor, lifted), reciprocal, near) * 0x1p-48F + 0.0F;
    }
    return x;
  }
#endif
  for (float& value : x) value = value == 0 ? 0.0F : value / divisor + 0.0F;
  return x;
}

}  // namespace blockscale
