// The order in which a product's tiles are computed.
#pragma once

#include <algorithm>

#include "format/divisor.hpp"

namespace blockscale::plan {

/// Tiles that run together should share rows of a as well as of b, so it takes 16 parts
/// of a at a time, and runs through them for one part of b after another.
struct TileOrder {
  static constexpr unsigned kAtOnce = 16;

  std::uint32_t a_parts;
  std::uint32_t b_parts;
  Divisor by_b_parts;
  Divisor by_rest;

  static constexpr TileOrder of(std::uint32_t a_parts, std::uint32_t b_parts) {
    return {a_parts, b_parts, Divisor::of(b_parts), Divisor::of(std::max(a_parts % kAtOnce, 1U))};
  }

  struct Place {
    unsigned a_part;
    unsigned b_part;
  };

  [[nodiscard]] BLOCKSCALE_INLINE Place place_of(unsigned tile) const {
    const unsigned rest = a_parts % kAtOnce;
    const unsigned whole = a_parts - rest;
    if (tile < whole * b_parts) {
      const unsigned set = by_b_parts.divide(tile / kAtOnce);
      return {set * kAtOnce + tile % kAtOnce, tile / kAtOnce - set * b_parts};
    }
    tile -= whole * b_parts;
    const unsigned b_part = by_rest.divide(tile);
    return {whole + tile - b_part * rest, b_part};
  }
};

}  // namespace blockscale::plan
