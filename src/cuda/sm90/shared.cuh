// The end of a block's shared memory, which is the same whatever its rings are.
#pragma once

#include "cuda/common/ring.cuh"
#include "cuda/sm90/params.hpp"

namespace blockscale::cuda::sm90 {

// NOLINTNEXTLINE(modernize-avoid-c-arrays): dynamic shared memory has no other spelling
extern __shared__ __align__(1024) std::uint8_t shared_memory[];

inline constexpr int kRingBarrierBytes = kMaxSlots * Ring::kBarrierBytesPerSlot;

inline constexpr int kBarrierPlace = kSharedBytes - kBarrierBytes;
inline constexpr int kChoicePlace = kBarrierPlace + 2 * kRingBarrierBytes;
inline constexpr int kFlaggedPlace = kSharedBytes - 1;  ///< Whether any of the block's tiles has a token with a flag.
inline constexpr int kTermPlace = kBarrierPlace - kTermBytes;
inline constexpr int kExpertTablePlace = kTermPlace - kExpertTableBytes;

template <class T>
__device__ __forceinline__ T* shared_at(int place) {
  return reinterpret_cast<T*>(shared_memory + place);
}

/// Whether the multipliers have their first weights, and the code of their loop. It only times loads, and orders
/// nothing.
class Beginning {
 public:
  __device__ static void init() { ptx::store_shared<4>(flag(), 0); }
  __device__ static void announce() { ptx::store_shared_volatile(flag(), 1); }

  __device__ static void wait() {
    while (*shared_at<volatile std::uint32_t>(kPlace) == 0) __nanosleep(20);
    __syncwarp();
  }

 private:
  static constexpr int kPlace = kSharedBytes - 8;

  __device__ static ptx::Shared flag() { return ptx::shared_address(shared_memory) + kPlace; }
};

/// A volatile store to a spare word. ptxas moves neither wgmma nor a later load of shared memory across it.
__device__ __forceinline__ void keep_order() {
  ptx::store_shared_volatile(ptx::shared_address(shared_memory) + kSharedBytes - 12, 1);
}

}  // namespace blockscale::cuda::sm90
