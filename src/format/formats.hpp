// A format is a traits type: its element type, its scale type and how many elements share a scale.
#pragma once

#include "blockscale/types.hpp"
#include "format/minifloat.hpp"

namespace blockscale {

struct Nvfp4 {
  using Element = E2M1;
  using Scale = E4M3;
  static constexpr int kBlock = 16;
  static constexpr int kBlockBytes = kBlock * Element::kBits / 8;
};

/// What host arithmetic needs to know of a format.
struct FormatSizes {
  int block;
  int block_bytes;
};

constexpr FormatSizes sizes_of(Format format) {
  switch (format) {
    case Format::nvfp4:
      return {Nvfp4::kBlock, Nvfp4::kBlockBytes};
  }
  return {};
}

}  // namespace blockscale
