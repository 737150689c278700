// Which tokens and which weight rows a block has.
#pragma once

#include "cuda/common/ptx.cuh"
#include "cuda/common/strips.cuh"
#include "cuda/sm80/sm80.hpp"

namespace blockscale::cuda::sm80 {

struct Work {
  const GroupParams& group;
  unsigned group_index;
  unsigned band;  ///< Of weight rows.
  int share_shift;
  int expert;
  Rows tokens;
  const std::uint8_t* values;  ///< Of the first token.
};

/// The expert's, for the rarer ways to end. It is opaque, or the common way would first load all that these need.
__device__ __forceinline__ Product whole_product(const Params& params, const Work& work) {
  return part_of(params.groups[ptx::opaque(work.group_index)].product, params.experts, work.expert);
}

/// Of a token, if there are flags.
__device__ __forceinline__ const std::uint8_t* flag_of(const Params& params, const Work& work, int token) {
  return work.group.token_flags + work.expert * params.expanded_rows_apart + work.tokens.first + token;
}

template <int Tokens>
__device__ __forceinline__ Work work_of_groups(const Params& params) {
  unsigned index = 0;
#pragma unroll
  for (const std::uint32_t end : params.block_ends) index += blockIdx.x >= end ? 1 : 0;
  const GroupParams& group = params.groups[index];
  const auto [strip, band] = group.order.place_of(blockIdx.x - group.first_block);
  const int first = static_cast<int>(strip) * Tokens;
  return {group,
          index,
          band,
          params.share_shift,
          0,
          {first, min(Tokens, group.product.a.rows - first)},
          group.tokens + first * group.token_stride};
}

/// There are blocks for as many strips as there can be, and those past the last get no tokens.
template <int Tokens>
__device__ __forceinline__ Work work_of_experts(const Params& params) {
  const GroupParams& group = params.groups[0];
  // One block always waits, so that whoever waits for this kernel has waited for the one before.
  if (!params.sizes_are_early || blockIdx.x == gridDim.x - 1) ptx::wait_for_previous_kernel();
  const int rows = group.product.a.rows;
  unsigned block = blockIdx.x;
  unsigned part = 0;
  int finer = 0;
  if (Tokens != kTiledTokens && params.tail.shift != 0) {
    const unsigned all = count_strips(params.experts, rows, Tokens) * group.order.b_parts;
    const unsigned first = all - min(all, params.tail.blocks);
    finer = block >= first ? params.tail.shift : 0;
    part = (block - first) & ((1U << finer) - 1);
    block = first + ((block - first) >> finer);
  }
  const unsigned strip = group.order.by_b_parts.divide(block);
  const unsigned band = ((block - strip * group.order.b_parts) << finer) + part;
  const auto [expert, tokens] = find_strip(params.experts, rows, Tokens, strip);
  return {group,
          0,
          band,
          params.share_shift + finer,
          expert,
          tokens,
          group.tokens + expert * params.token_step + tokens.first * group.token_stride};
}

/// The compiler knows that it is uniform, and does not keep what follows from one call for the next.
__device__ __forceinline__ int own_warp() {
  return __reduce_max_sync(~0U, static_cast<int>(ptx::opaque(threadIdx.x) / 32));
}

/// A warp's place among those of its tile. They take the stages of K in turn, and then the tokens.
struct Share {
  int index;
  int count;
};

struct WarpTile {
  Rows weights;  ///< Their count is 0 or less past the end of b.
  Share share;

  template <int Tokens>
  __device__ __forceinline__ static WarpTile of(const Work& work, unsigned band, int warp) {
    constexpr bool kTiled = Tokens == kTiledTokens;
    const int shift = kTiled ? 0 : work.share_shift;
    const int first = static_cast<int>((band * (kTiled ? kTiledWarps : blockDim.x / 32) + warp) >> shift) * kTileRows;
    return {{first, min(kTileRows, work.group.product.b.rows - first)}, {warp & ((1 << shift) - 1), 1 << shift}};
  }
};

}  // namespace blockscale::cuda::sm80
