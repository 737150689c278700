// Which tokens and which weight rows a block of the narrow kernel has.
#pragma once

#include "cuda/common/ptx.cuh"
#include "cuda/narrow/narrow.hpp"

namespace blockscale::cuda::narrow {

struct Work {
  const GroupParams& group;
  unsigned block;  ///< Among those that have the same tokens.
  int expert;
  Rows tokens;
  const std::uint8_t* values;  ///< Of the first token.
};

__device__ __forceinline__ Work work_of_groups(const Params& params) {
  unsigned index = 0;
#pragma unroll
  for (const std::uint32_t end : params.block_ends) index += blockIdx.x >= end ? 1 : 0;
  const GroupParams& group = params.groups[index];
  const unsigned copy = ptx::cluster_in_grid() & (params.copies - 1);
  return {group, blockIdx.x - group.first_block, 0, {0, group.product.a.rows}, group.tokens + copy * params.token_step};
}

/// The experts' rows are cut into strips of `Tokens`, and there are blocks for as many strips as there can be.
/// Those past the last get no tokens. Each warp counts for itself, a lane taking some adjacent experts.
template <int Tokens>
__device__ __forceinline__ Work work_of_experts(const Params& params) {
  const GroupParams& group = params.groups[0];
  const Experts& experts = params.experts;
  const unsigned strip = params.by_strip_blocks.divide(blockIdx.x);
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int each = ceil_div(experts.count, 32);
  const auto rows_of = [&](int i) {
    const Rows rows = experts.rows_of(min(lane * each + i, experts.count - 1), group.product.a.rows);
    return Rows{rows.first, lane * each + i < experts.count ? rows.count : 0};
  };
  const auto strips_of = [](Rows rows) { return (static_cast<unsigned>(rows.count) + Tokens - 1) / Tokens; };
  ptx::wait_for_previous_kernel();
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
  int expert = 0;
  Rows tokens{};
#pragma unroll 4
  for (int i = 0; i < each; ++i) {
    const Rows rows = rows_of(i);
    if (left < strips_of(rows)) {
      const int skipped = static_cast<int>(left) * Tokens;
      expert = lane * each + i;
      tokens = {rows.first + skipped, min(rows.count - skipped, Tokens)};
    }
    left -= strips_of(rows);
  }
  const int finder = __ffs(static_cast<int>(__ballot_sync(~0U, tokens.count > 0))) - 1;
  const auto found = [&](int value) { return __reduce_add_sync(~0U, lane == finder ? value : 0); };
  expert = found(expert);
  tokens = {found(tokens.first), found(tokens.count)};
  return {group, blockIdx.x - strip * params.strip_blocks, expert, tokens,
          group.tokens + expert * params.token_step + tokens.first * group.token_stride};
}

}  // namespace blockscale::cuda::narrow
