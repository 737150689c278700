// Division by a multiplication. A kernel's own division takes as long as a third of a stage.
#pragma once

#include <bit>

#include "format/portable.hpp"

namespace blockscale {

/// For numbers below 2^31.
struct Divisor {
  std::uint32_t multiplier;
  std::uint32_t shift;

  static constexpr Divisor of(std::uint32_t divisor) {
    const auto shift = static_cast<std::uint32_t>(31 + std::bit_width(divisor - 1));
    return {static_cast<std::uint32_t>(ceil_div(std::uint64_t{1} << shift, divisor)), shift};
  }

  [[nodiscard]] BLOCKSCALE_INLINE std::uint32_t divide(std::uint32_t number) const {
    return static_cast<std::uint32_t>(std::uint64_t{number} * multiplier >> shift);
  }
};

/// For a number below 2^16 and a divisor that the host does not know. If that is 0, so is the quotient.
BLOCKSCALE_INLINE std::uint32_t small_quotient(std::uint32_t number, std::uint32_t divisor) {
  if (divisor == 0) return 0;
#ifdef __CUDA_ARCH__
  float inverse = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(static_cast<float>(divisor)));
  return static_cast<std::uint32_t>((static_cast<float>(number) + 0.5F) * inverse);
#else
  return number / divisor;
#endif
}

}  // namespace blockscale
