// A tile, and how a stage of its weights lies in shared memory. Every warp role shares these.
#pragma once

#include "cuda/common/ring.cuh"
#include "cuda/sm90/params.hpp"

namespace blockscale::cuda::sm90 {

/// A run of an operand's rows. Whatever a tile holds past `count` is junk, and is never stored.
struct Rows {
  int first;
  int count;
};

struct Tile {
  const GroupParams& group;
  Rows weights;
  Rows tokens;

  __device__ Tile(const Params& params, const plan::TileWalk& walk) : group(params.groups[walk.group()]) {
    const Tiling& tiling = group.tiling;
    const auto part = [](unsigned index, int size, int total) {
      const int first = static_cast<int>(index) * size;
      return Rows{first, min(size, total - first)};
    };
    const auto index = static_cast<unsigned>(walk.tile());
    weights = part(index / tiling.strips, tiling.bands * kBandRows, group.weight_rows);
    tokens = part(index % tiling.strips, tiling.tokens, group.tokens);
  }
};

// A slot of weights holds the codes of every band, 64 bytes a row, and then each band's two interleaved scale atoms.

__device__ constexpr unsigned code_place(unsigned row, unsigned block) {
  return row * kStageRowBytes + block * Nvfp4::kBlockBytes;
}

__device__ constexpr unsigned scale_place(unsigned bands, unsigned row, unsigned block) {
  return code_place(bands * kBandRows, 0) + Interleaved::offset<unsigned>(row, block, kStageBlocks);
}

}  // namespace blockscale::cuda::sm90
