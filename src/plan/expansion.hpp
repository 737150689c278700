// The workspace of a GPU product: operand a, expanded to 16 bits.
#pragma once

#include "plan/route.hpp"

namespace blockscale::plan {

inline constexpr int kStageK = 128;  ///< A tile is summed in stages of this much K, or of a multiple.
inline constexpr int kOctet = 8;     ///< Rows of a are expanded, and multiplied, eight at a time.

/// For the wide kernel, an expansion is [stage][octet][16 matrices][8 rows][8 values], padded with zeros, so that a
/// stage of any run of octets is one copy. Values are in the order that the weights' decoders yield. Split tokens
/// have two stages for each of the weights'. For the other kernels, it is row-major and in order.
inline constexpr int kOctetBytes = kOctet * kStageK * 2;
inline constexpr int kMatrixBytes = 128;

inline constexpr int kWorkspaceAlignment = 256;

BLOCKSCALE_INLINE constexpr std::int32_t stage_count(std::int32_t k) { return ceil_div(k, kStageK); }

constexpr std::int64_t value_bytes(const Matrix& a, const Route& route) {
  const int parts = route.splits && route.kernel == Kernel::wide ? 2 : 1;
  return std::int64_t{parts} * stage_count(a.cols) * ceil_div(a.rows, kOctet) * kOctetBytes;
}

/// After the values of an MX operand comes a byte for each row, which is 1 if BF16 could not hold that row.
constexpr std::int64_t expanded_bytes(const Matrix& a, const Route& route) {
  if (!route.expands) return 0;
  return value_bytes(a, route) + (is_mx(a.kind) ? round_up(a.rows, kWorkspaceAlignment) : 0);
}

/// Whether the same operands could need an expansion if they had fewer rows.
constexpr bool spares_expansion(const Route& route) {
  return is_ordered(route.scheme) || route.scheme == Scheme::mxfp4_fp8 || route.conversion == Conversion::in_ring ||
         route.conversion == Conversion::widened;
}

constexpr Route expanding(Route route) {
  route.expands = true;
  route.conversion = Conversion::none;
  return route;
}

}  // namespace blockscale::plan
