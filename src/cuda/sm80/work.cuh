// Which tokens and which weight rows a block has.
#pragma once

#include "cuda/common/ptx.cuh"
#include "cuda/sm80/sm80.hpp"

namespace blockscale::cuda::sm80 {

struct Work {
  const GroupParams& group;
  unsigned group_index;
  unsigned band;  ///< Of weight rows.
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
  const unsigned copy = ptx::cluster_in_grid() & (params.copies - 1);
  const auto [strip, band] = group.order.place_of(blockIdx.x - group.first_block);
  const int first = static_cast<int>(strip) * Tokens;
  return {group,
          index,
          band,
          0,
          {first, min(Tokens, group.product.a.rows - first)},
          group.tokens + copy * params.token_step + first * group.token_stride};
}

struct ExpertRows {
  int expert;
  Rows rows;
};

/// The experts' rows are cut into strips of `Tokens`. A warp finds one of those, a lane taking some adjacent experts.
/// It leaves `found` as it is if there are fewer.
template <int Tokens>
__device__ __forceinline__ void find_strip(const Experts& experts, int all_rows, unsigned strip, ExpertRows& found) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int each = ceil_div(experts.count, 32);
  const auto rows_of = [&](int i) {
    const Rows rows = experts.rows_of(min(lane * each + i, experts.count - 1), all_rows);
    return Rows{rows.first, lane * each + i < experts.count ? rows.count : 0};
  };
  const auto strips_of = [](Rows rows) { return (static_cast<unsigned>(rows.count) + Tokens - 1) / Tokens; };
  unsigned own = 0;
#pragma unroll 4
  for (int i = 0; i < each; ++i) own += strips_of(rows_of(i));
  unsigned end = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const unsigned before = __shfl_up_sync(~0U, end, distance);
    if (lane >= distance) end += before;
  }
  unsigned left = strip - (end - own);
#pragma unroll 4
  for (int i = 0; i < each; ++i) {
    const Rows rows = rows_of(i);
    if (left < strips_of(rows)) {
      const int skipped = static_cast<int>(left) * Tokens;
      found = {lane * each + i, {rows.first + skipped, min(rows.count - skipped, Tokens)}};
    }
    left -= strips_of(rows);
  }
}

/// There are blocks for as many strips as there can be, and those past the last get no tokens.
template <int Tokens>
__device__ __forceinline__ Work work_of_experts(const Params& params) {
  __shared__ ExpertRows found;
  const GroupParams& group = params.groups[0];
  const unsigned strip = group.order.by_b_parts.divide(blockIdx.x);
  if (threadIdx.x < 32) {
    found = {};
    __syncwarp();
    ptx::wait_for_previous_kernel();
    find_strip<Tokens>(params.experts, group.product.a.rows, strip, found);
  }
  __syncthreads();
  const auto uniform = [](int value) { return __reduce_max_sync(~0U, value); };
  const int expert = uniform(found.expert);
  const Rows tokens{uniform(found.rows.first), uniform(found.rows.count)};
  return {group,  0,      blockIdx.x - strip * group.order.b_parts,
          expert, tokens, group.tokens + expert * params.token_step + tokens.first * group.token_stride};
}

}  // namespace blockscale::cuda::sm80
