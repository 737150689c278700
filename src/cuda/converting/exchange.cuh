// How the warps of a cluster bring their sums to the blocks that store them.
#pragma once

#include "cuda/sm80/store.cuh"

namespace blockscale::cuda::sm80 {

/// A warp sums what another would if no cluster shared the tokens: the one in which its own place in the cluster and
/// the low bits of its place in the block are exchanged. All warps of a block so need the same stages of K, and every
/// sum is made in the same order whatever the cluster's size.
class Exchange {
 public:
  struct Memory {
    std::uint64_t barrier;
    std::array<std::uint32_t, kNarrowWarps> doubts;
  };

  __device__ Exchange(int cluster_shift, const Work& work, Memory& memory)
      : work_(work),
        memory_(memory),
        alone_(cluster_shift == 0),
        rank_(alone_ ? 0 : static_cast<int>(ptx::block_in_cluster())),
        block_(own_warp() & ((1 << cluster_shift) - 1)),
        warp_(own_warp() - block_ + rank_) {}

  __device__ __forceinline__ void start() const {
    if (alone_ || own_warp() != 0 || !ptx::elect_one()) return;
    ptx::barrier_init(barrier(), 1);
    ptx::barrier_arrive_expecting(barrier(), kNarrowWarps * (work_.tokens.count * kTileRows + 1) * 4);
    ptx::fence_barrier_init();
  }

  [[nodiscard]] __device__ WarpTile summed_tile() const {
    return WarpTile::of<plan::kOctet>(work_, work_.band - rank_ + block_, warp_);
  }

  /// All threads of the cluster call it. It leaves the sums in that warp's part, over the tokens, and returns the
  /// doubts that this block has received, joined.
  template <class Sums>
  __device__ __forceinline__ std::uint32_t deliver(const Parts& all, const Sums& sums, std::uint32_t doubt) const {
    doubt = __reduce_or_sync(~0U, doubt);
    if (alone_) {
      __syncthreads();
      all.write<1>(warp_, sums);
      memory_.doubts[warp_] = doubt;
      __syncthreads();
    } else {
      ptx::cluster_arrive_relaxed();
      ptx::cluster_wait();
      const ptx::Shared arrived = ptx::in_block(barrier(), block_);
      all.each_quad<1>(warp_, sums, [&](int token, float* to, float4 quad) {
        if (token < work_.tokens.count) ptx::send(ptx::in_block(ptx::shared_address(to), block_), quad, arrived);
      });
      if (threadIdx.x % 32 == 0)
        ptx::send(ptx::in_block(ptx::shared_address(&memory_.doubts[warp_]), block_), doubt, arrived);
      ptx::barrier_wait(barrier(), 0);
    }
    return __reduce_or_sync(~0U, memory_.doubts[threadIdx.x % kNarrowWarps]);
  }

 private:
  [[nodiscard]] __device__ ptx::Shared barrier() const { return ptx::shared_address(&memory_.barrier); }

  const Work& work_;
  Memory& memory_;
  bool alone_;
  int rank_;
  int block_;  ///< That other warp's, in the cluster.
  int warp_;   ///< Its place there.
};

}  // namespace blockscale::cuda::sm80
