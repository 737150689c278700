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

}  // namespace blockscale
