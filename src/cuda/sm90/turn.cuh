// Warpgroups that start their wgmma together also end them together. Both then decode while the tensor cores idle, and
// nothing parts them again. So they take turns, a stage each.
#pragma once

#include "cuda/sm90/sums.cuh"

namespace blockscale::cuda::sm90 {

/// That of a multiplier warp, and of the other warpgroup's warp that shares its tensor core. Each has a barrier.
class Turn {
 public:
  /// On narrower tiles the tensor cores are mostly idle anyway.
  static constexpr int kFewestTokens = 40;

  /// A whole warp makes it. The reduction gives a uniform register.
  __device__ explicit Turn(unsigned thread) : barrier_(__reduce_max_sync(~0U, kFirstBarrier + thread / 32)) {}

  // Before and after all of a block's tiles. The first warpgroup begins.
  __device__ void open() const { hand_over(is_second()); }
  __device__ void close() const { take(!is_second()); }

  __device__ void take(bool wanted) const { ptx::sync_pair_if(wanted, barrier_); }

  /// Follows each of a stage's wgmma. The last quarter of those hides the time that the other warp takes to start.
  __device__ void issued(int count, int all, bool wanted) const {
    if (4 * count == 3 * all) hand_over(wanted);
  }

 private:
  static constexpr unsigned kPartners = kMultiplierWarps / 2;
  static constexpr unsigned kFirstBarrier = ptx::kBarriers - kMultiplierWarps;

  [[nodiscard]] __device__ bool is_second() const { return (barrier_ & kPartners) != 0; }

  __device__ void hand_over(bool wanted) const { ptx::arrive_at_pair_if(wanted, barrier_ ^ kPartners); }

  unsigned barrier_;
};

}  // namespace blockscale::cuda::sm90
