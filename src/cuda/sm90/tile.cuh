// A tile, and how a stage of it lies in shared memory. Every warp role shares these.
#pragma once

#include "cuda/common/repair.cuh"
#include "cuda/common/ring.cuh"
#include "cuda/sm90/params.hpp"

namespace blockscale::cuda::sm90 {

/// Whatever a tile holds past the counts of its rows is junk, and is never stored.
struct Tile {
  const GroupParams& group;
  Rows weights;
  Rows tokens;
  int first_stage = 0;  ///< This block's share of K.
  int stages;
  int splits;

  __device__ Tile(const Params& params, const plan::TileWalk& walk)
      : group(params.groups[walk.group()]), stages(group.tiling.stages), splits(params.splits) {
    const auto part = [](int index, int size, int total) {
      return Rows{index * size, min(size, total - index * size)};
    };
    const Tiling::Place place = group.tiling.place_of(walk.tile());
    weights = part(place.band, kTileRows, group.product.b.rows);
    tokens = part(place.strip, group.tiling.tokens, group.product.a.rows);
    if (const unsigned blocks = params.cluster; blocks > 1) {
      first_stage = static_cast<int>(stages * ptx::block_in_cluster() / blocks);
      stages = static_cast<int>(stages * (ptx::block_in_cluster() + 1) / blocks) - first_stage;
    }
  }
};

/// A slot holds the codes of each row, swizzled as TMA does if they are 128 bytes. A slot of FP8 tokens is the same.
template <int RowBytes>
__device__ constexpr unsigned code_place(unsigned row, unsigned byte) {
  return row * RowBytes + (RowBytes == 128 ? byte ^ row % 8 * 16 : byte);
}

/// After a slot's weights come their scale bytes, interleaved, `Blocks` for each row.
template <int Blocks>
__device__ constexpr unsigned scale_place(unsigned row, unsigned block) {
  return Interleaved::offset<unsigned>(row, block, Blocks);
}

/// Or FP32 scales: for each token, placed so that a multiplier thread reads those of two octets at once,
__device__ constexpr unsigned token_scale_place(unsigned token) {
  return (token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2) * sizeof(float);
}

/// and then for each weight row.
__device__ constexpr unsigned row_scale_place(unsigned row) { return (kMaxTokens + row) * sizeof(float); }

}  // namespace blockscale::cuda::sm90
