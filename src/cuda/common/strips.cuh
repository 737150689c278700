// Finds a strip of an expert's tokens from its number.
#pragma once

#include "format/experts.hpp"

namespace blockscale::cuda {

struct ExpertRows {
  int expert;
  Rows rows;

  /// Gives a warp's lanes what one has found, where the others have zeros. The compiler then knows that it is uniform.
  [[nodiscard]] __device__ __forceinline__ ExpertRows spread() const {
    const auto largest = [](int value) { return __reduce_max_sync(~0U, value); };
    return {largest(expert), {largest(rows.first), largest(rows.count)}};
  }
};

/// The experts' rows are cut into strips of `tokens`. A warp finds one of those, a lane taking some adjacent experts.
/// Only that lane sets `found`, and none if there are fewer.
__device__ __forceinline__ void find_strip(const Experts& experts, int all_rows, int tokens, unsigned strip,
                                           ExpertRows& found) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int each = ceil_div(experts.count, 32);
  const auto rows_of = [&](int i) {
    const Rows rows = experts.rows_of(min(lane * each + i, experts.count - 1), all_rows);
    return Rows{rows.first, lane * each + i < experts.count ? rows.count : 0};
  };
  const auto strips_of = [&](Rows rows) { return (static_cast<unsigned>(rows.count) + tokens - 1) / tokens; };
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
      const int skipped = static_cast<int>(left) * tokens;
      found = {lane * each + i, {rows.first + skipped, min(rows.count - skipped, tokens)}};
    }
    left -= strips_of(rows);
  }
}

}  // namespace blockscale::cuda
