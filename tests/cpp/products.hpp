// Operands for the planner's tests.
#pragma once

#include "format/product.hpp"

namespace blockscale::plan {

/// Aligned, but with no memory behind it.
inline Product product(Kind a, Kind b, int m, int n, int k) {
  const auto matrix = [k](Kind kind, int rows) {
    const auto bits = static_cast<std::uint8_t>(is_dense(kind) ? 16 : sizes_of(static_cast<Format>(kind)).bits);
    return Matrix{nullptr, nullptr, round_up(std::int64_t{k} * bits / 8, 32), 0, rows, k, kind, bits, false,
                  false,   true};
  };
  return {matrix(a, m), matrix(b, n), {}};
}

}  // namespace blockscale::plan
