// A run is 16 adjacent elements of a row. Every format's K, and every block, is a whole number of runs.
#pragma once

#include <array>
#include <cmath>

#include "format/dense.hpp"

namespace blockscale {

inline constexpr int kRunLength = 16;

using RunValues = std::array<float, kRunLength>;

/// A run as it lies in memory.
template <class Dense>
using RunBits = std::array<typename Dense::Bits, kRunLength>;

template <class Dense>
BLOCKSCALE_INLINE RunValues widen_run(const RunBits<Dense>& bits) {
  RunValues values;
  for (int i = 0; i < kRunLength; ++i) values[i] = Dense::widen(bits[i]);
  return values;
}

BLOCKSCALE_INLINE bool is_finite(float x) { return magnitude_bits(x) < kFloatInfinity; }

/// The larger magnitude, or NaN if either is.
BLOCKSCALE_INLINE float larger_magnitude(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
  return a;
#else
  return bits_as<float>(std::max(magnitude_bits(a), magnitude_bits(b)));
#endif
}

/// The largest magnitude, or NaN if there is one.
BLOCKSCALE_INLINE float run_amax(const RunValues& x) {
  float amax = x[0];
  for (int i = 1; i < kRunLength; ++i) amax = larger_magnitude(amax, x[i]);
  return amax;
}

/// The largest finite magnitude, found without widening each value.
template <class Dense>
BLOCKSCALE_INLINE float finite_amax(const RunBits<Dense>& bits) {
  using Bits = Dense::Bits;
  using Signed = std::make_signed_t<Bits>;
  // Adding one to the exponent field carries infinity and NaN into the sign, so a signed maximum passes them over.
  constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
  constexpr Bits kStep = Bits{1} << (std::is_same_v<Dense, Float16> ? 10 : 8 * sizeof(Bits) - 9);
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Bits) == 2) {
    constexpr std::uint32_t kBoth = 0x10001;
    std::uint32_t largest = kStep * kBoth;
    for (const std::uint32_t pair : bits_as<std::array<std::uint32_t, kRunLength / 2>>(bits)) {
      largest = __vmaxs2(largest, (pair & ~(kSign * kBoth)) + kStep * kBoth);
    }
    return Dense::widen(std::max(largest >> 16, largest & 0xFFFF) - kStep);
  }
#endif
  Signed largest = kStep;
  for (const Bits value : bits) largest = std::max(largest, static_cast<Signed>((value & ~kSign) + kStep));
  return Dense::widen(static_cast<Bits>(largest - kStep));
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

}  // namespace blockscale
