// Finds a strip of an expert's tokens from its number.
#pragma once

#include "format/experts.hpp"

namespace blockscale::cuda {

struct ExpertRows {
  int expert;
  Rows rows;
};

// The experts' rows are cut into strips of `tokens`. A whole warp calls these, and the compiler knows their results to
// be uniform.

__device__ __forceinline__ unsigned strips_of(Rows rows, int tokens) {
  return (static_cast<unsigned>(rows.count) + tokens - 1) / tokens;
}

/// Past the last expert there are none.
__device__ __forceinline__ Rows rows_or_none(const Experts& experts, int expert, int all_rows) {
  const Rows rows = experts.rows_of(min(expert, experts.count - 1), all_rows);
  return {rows.first, expert < experts.count ? rows.count : 0};
}

inline constexpr int kExpertsAtOnce = 128;

__device__ __forceinline__ unsigned count_strips(const Experts& experts, int all_rows, int tokens) {
  unsigned own = 0;
#pragma unroll 1
  for (int first = 0; first < experts.count; first += kExpertsAtOnce) {
#pragma unroll
    for (int i = 0; i < kExpertsAtOnce; i += 32)
      own += strips_of(rows_or_none(experts, first + i + static_cast<int>(threadIdx.x % 32), all_rows), tokens);
  }
  return __reduce_add_sync(~0U, own);
}

/// It has no rows if there are fewer strips.
__device__ __forceinline__ ExpertRows find_strip(const Experts& experts, int all_rows, int tokens, unsigned strip) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  // First the 32 experts that have it, one for each lane.
  ExpertRows own{-1, {}};
#pragma unroll 1
  for (int first = 0; first < experts.count && own.expert < 0; first += kExpertsAtOnce) {
#pragma unroll
    for (int i = 0; i < kExpertsAtOnce; i += 32) {
      const int expert = first + i + lane;
      const Rows rows = rows_or_none(experts, expert, all_rows);
      const unsigned strips = __reduce_add_sync(~0U, strips_of(rows, tokens));
      if (own.expert < 0 && strip < strips) own = {expert, rows};
      if (own.expert < 0) strip -= strips;
    }
  }
  const unsigned count = strips_of(own.rows, tokens);
  unsigned end = count;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const unsigned before = __shfl_up_sync(~0U, end, distance);
    if (lane >= distance) end += before;
  }
  const unsigned index = strip - (end - count);
  const int owner = __ffs(static_cast<int>(__ballot_sync(~0U, index < count))) - 1;
  const auto from_owner = [&](int value) { return __reduce_max_sync(~0U, lane == owner ? value : 0); };
  const auto skipped = static_cast<int>(lane == owner ? index * tokens : 0);
  return {from_owner(own.expert),
          {from_owner(own.rows.first + skipped), from_owner(min(own.rows.count - skipped, tokens))}};
}

}  // namespace blockscale::cuda
