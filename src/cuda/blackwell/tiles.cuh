// A block's tiles. Each warp finds them for itself.
#pragma once

#include "cuda/blackwell/blackwell.hpp"
#include "cuda/common/strips.cuh"

namespace blockscale::cuda::blackwell {

struct Tile {
  int group;
  int expert;
  Rows tokens;
  Rows weights;
  int part;  ///< Of K.
  int first_stage;
  int end_stage;
};

__device__ __forceinline__ Rows rows_of_part(unsigned part, int size, int all) {
  const int first = static_cast<int>(part) * size;
  return {first, min(size, all - first)};
}

__device__ __forceinline__ Tile tile_of_groups(const Params& params, int group, int index) {
  const Tiling& tiling = params.plan.tilings[group];
  const Product& product = params.groups[group].product;
  const int parts = params.plan.parts;
  const int part = index % parts;
  const auto [strip, band] = tiling.order.place_of(index / parts);
  return {group,
          0,
          rows_of_part(strip, tiling.tokens, product.a.rows),
          rows_of_part(band, kTileRows, product.b.rows),
          part,
          tiling.stages * part / parts,
          tiling.stages * (part + 1) / parts};
}

/// It has no tokens if the experts have fewer tiles.
__device__ __forceinline__ Tile tile_of_experts(const Params& params, unsigned index) {
  const Tiling& tiling = params.plan.tilings[0];
  const Product& product = params.groups[0].product;
  const unsigned strip = tiling.order.by_b_parts.divide(index);
  const auto [expert, tokens] = index < params.plan.routed_tiles
                                    ? find_strip(params.experts, product.a.rows, tiling.tokens, strip)
                                    : ExpertRows{};
  return {0, expert, tokens,       rows_of_part(index - strip * tiling.order.b_parts, kTileRows, product.b.rows),
          0, 0,      tiling.stages};
}

template <class Visit>
__device__ __forceinline__ void for_each_tile(const Params& params, Visit visit) {
  plan::TileWalk walk(params.plan.schedule, static_cast<int>(blockIdx.x));
  do {
    const Tile tile = params.experts.sizes == nullptr ? tile_of_groups(params, walk.group(), walk.tile())
                                                      : tile_of_experts(params, walk.round() * gridDim.x + blockIdx.x);
    if (tile.tokens.count == 0) return;
    visit(tile);
  } while (walk.advance());
}

}  // namespace blockscale::cuda::blackwell
