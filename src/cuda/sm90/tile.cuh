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
  int first_stage;  ///< This block's share of K.
  int stages;
  int splits;
  bool waits;

  /// An expansion kernel lets this one start only after the stream's earlier work, so then only its reader waits.
  __device__ Tile(const Params& params, const plan::TileWalk& walk, bool reads_expansion = false)
      : group(params.groups[walk.group()]),
        splits(params.splits),
        waits(!params.continues_pass && (params.exchanged || reads_expansion)) {
    const auto part = [](int index, int size, int total) {
      return Rows{index * size, min(size, total - index * size)};
    };
    const auto [a_part, b_part] = group.tiling.order.place_of(walk.tile());
    const auto band = static_cast<int>(params.exchanged ? a_part : b_part);
    const auto strip = static_cast<int>(params.exchanged ? b_part : a_part);
    const auto block = static_cast<int>(ptx::block_in_cluster());
    weights = part(band, kTileRows, group.product.b.rows);
    tokens = part(strip, group.tiling.tokens, group.product.a.rows);
    first_stage = block * group.tiling.stages + min(block, group.tiling.extra_stages);
    stages = group.tiling.stages + (block < group.tiling.extra_stages ? 1 : 0);
  }

  /// Comes before any use of global memory, and as late as it can, so that all else is ready when the wait ends.
  __device__ void wait_for_inputs() const {
    if (!waits) return;
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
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

/// Or FP32 scales: one for each of those rows, and then one for each token or for each 64 of them.
__device__ constexpr unsigned row_scale_place(unsigned row) { return kTileRows * kStageK + row * sizeof(float); }
__device__ constexpr unsigned token_scale_place(unsigned index) { return row_scale_place(kTileRows + index); }

}  // namespace blockscale::cuda::sm90
