// A format is a traits type: its element type, its scale type and how many elements share a scale.
#pragma once

#include "blockscale/types.hpp"
#include "format/minifloat.hpp"

namespace blockscale {

template <class ElementType, class ScaleType, int Block>
struct BlockFormat {
  using Element = ElementType;
  using Scale = ScaleType;
  static constexpr int kBlock = Block;
};

template <class Element>
using Mx = BlockFormat<Element, E8M0, 32>;

using Nvfp4 = BlockFormat<E2M1, E4M3, 16>;
using Fp8Block = BlockFormat<E4M3, float, 128>;

/// What arithmetic on sizes needs to know of a format.
struct FormatSizes {
  int bits;        ///< That a code takes in memory.
  int block;       ///< Elements of a row that share a scale. The last block of an FP8 row may be short.
  int block_rows;  ///< Rows that share it.
  int scale_bytes;
  int k_multiple;
};

BLOCKSCALE_INLINE constexpr bool is_mxfp6(Format format) {
  return format == Format::mxfp6_e2m3 || format == Format::mxfp6_e3m2;
}

BLOCKSCALE_INLINE constexpr FormatSizes sizes_of(Format format, const Storage& storage = {}) {
  switch (format) {
    case Format::nvfp4:
      return {4, 16, 1, 1, 16};
    case Format::mxfp4:
      return {4, 32, 1, 1, 32};
    case Format::mxfp6_e2m3:
    case Format::mxfp6_e3m2:
      return {storage.codes == CodeLayout::bytes ? 8 : 6, 32, 1, 1, 32};
    case Format::mxfp8:
      return {8, 32, 1, 1, 32};
    case Format::fp8:
      return {8, 128, 1, 0, 16};
    case Format::fp8_block:
      return {8, 128, storage.block_rows == 1 ? 1 : 128, 4, 16};
  }
  return {};
}

}  // namespace blockscale
