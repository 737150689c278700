// The words that tell tcgen05 where its operands are, and what they are. Both are K-major.
#pragma once

#include "cuda/blackwell/operands.hpp"
#include "format/portable.hpp"

namespace blockscale::cuda::sm100 {

/// `stride` is the bytes from eight rows to the next eight.
BLOCKSCALE_INLINE constexpr std::uint64_t describe_rows(std::uint32_t address, std::uint64_t stride,
                                                        std::uint64_t swizzle) {
  constexpr std::uint64_t kVersion = 1;
  return (address & 0x3FFFF) >> 4 | stride >> 4 << 32 | kVersion << 46 | swizzle << 61;
}

/// Rows of 64 or 128 bytes, swizzled as TMA leaves them. An address further into the first row moves along K.
BLOCKSCALE_INLINE constexpr std::uint64_t describe_codes(std::uint32_t address, int row_bytes) {
  return describe_rows(address, 8 * row_bytes, row_bytes == 128 ? 2 : 4);
}

/// An atom: 32 rows of 16 bytes.
BLOCKSCALE_INLINE constexpr std::uint64_t describe_scales(std::uint32_t address) {
  return describe_rows(address, 8 * 16, 0);
}

BLOCKSCALE_INLINE constexpr std::uint32_t type_field(isa::MmaKind kind, isa::Element element) {
  if (kind != isa::MmaKind::mxf8f6f4) return 1;
  return element == isa::Element::e4m3 ? 0 : 2 + static_cast<std::uint32_t>(element);
}

/// For 128 by n sums.
BLOCKSCALE_INLINE constexpr std::uint32_t describe_mma(isa::MmaKind kind, isa::Element a, isa::Element b,
                                                       std::uint32_t n) {
  const std::uint32_t e8m0 = kind == isa::MmaKind::mxf4nvf4 ? 0 : 1;
  return type_field(kind, a) << 7 | type_field(kind, b) << 10 | n / 8 << 17 | e8m0 << 23 | 1U << 27;
}

/// What to add to that, for scales that start further into their columns.
BLOCKSCALE_INLINE constexpr std::uint32_t from_scale_byte(std::uint32_t byte) { return byte << 4 | byte << 29; }

}  // namespace blockscale::cuda::sm100
