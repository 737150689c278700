// For an FP8 pair: 16-bit results go to a buffer in shared memory, and TMA takes them from there while the next tile is
// summed. From registers the output takes 32 bytes a cycle, and the tensor cores would idle meanwhile.
#pragma once

#include "cuda/common/decoders.cuh"
#include "cuda/sm90/sums.cuh"
#include "cuda/sm90/tile.cuh"

namespace blockscale::cuda::sm90 {

/// A box has a warpgroup's rows, so a warp sends one at most. Warps that send several smaller ones wait for TMA.
class BufferedStore {
 public:
  /// The buffer follows the ring.
  __device__ BufferedStore(const Ring& ring, unsigned thread) : start_(ring.end() + thread / 128 * kBoxBytes) {}

  template <int Tokens, bool Half>
  __device__ __forceinline__ void write(const Sums<Tokens>& sums, std::array<float, 2> factors) const {
    const unsigned thread = ptx::opaque(threadIdx.x) % 128;
    const ptx::Shared own = start_ + code_place<kSliceBytes, true>(thread / 32 * 16 + thread % 16, thread & 16);
    wait();
    ptx::sync_warpgroup();
#pragma unroll
    for (int first = 0; first < Tokens; first += 2 * kOctet) {
      const auto pair = [&](int i) {
        return round_pair({sums[first / 2 + 2 * i] * factors[i % 2], sums[first / 2 + 2 * i + 1] * factors[i % 2]},
                          Half);
      };
      ptx::store_matrices((own ^ first % kFp8Box * 2) + first / kFp8Box * kBoxStep,
                          {pair(0), pair(1), pair(2), pair(3)});
    }
  }

  template <int Tokens>
  __device__ __forceinline__ void send(const Tile& tile) const {
    const CUtensorMap& map = tile.params.map(tile.group, kResultMap);
    const int warp = __shfl_sync(~0U, static_cast<int>(multiplier_thread() / 32), 0);
    const ptx::Shared from = __shfl_sync(~0U, start_, 0);
    const int box = warp % 4;
    ptx::fence_async_proxy();
    ptx::sync_warpgroup();
    if (box < Tokens / kFp8Box && ptx::elect_one()) {
      ptx::tma_store_box(map,
                         {2 * (tile.tokens.first + box * kFp8Box), tile.weights.first + warp / 4 * kResultBoxRows, 0},
                         from + box * kBoxStep);
      ptx::commit_stores();
    }
    __syncwarp();
  }

  /// Until TMA has read what the warp has sent.
  __device__ static void wait() {
    ptx::wait_for_store_reads();
    __syncwarp();
  }

 private:
  static constexpr int kBoxBytes = kResultBoxRows * kSliceBytes;
  static constexpr int kBoxStep = kTileRows * kSliceBytes;
  static_assert(kMaxTokens / kFp8Box <= kMultiplierWarps / 2);

  ptx::Shared start_;
};

}  // namespace blockscale::cuda::sm90
