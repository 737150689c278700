// A circular buffer in shared memory, between warps that fill its slots and warps that read them.
#pragma once

#include "cuda/common/ptx.cuh"

namespace blockscale::cuda {

/// How warps use a ring's barriers.
struct WarpBarriers {
  __device__ static void init(ptx::Shared barrier, int arrivals) { ptx::barrier_init(barrier, arrivals); }
  __device__ static void wait(ptx::Shared barrier, std::uint32_t parity) { ptx::barrier_wait(barrier, parity); }

  /// Once for the whole warp.
  template <class... Each>
  __device__ static void arrive(Each... barriers) {
    __syncwarp();
    if (ptx::elect_one()) (ptx::barrier_arrive(barriers), ...);
  }
};

/// One warp's place in a ring. Each slot has two barriers, "filled" and "released"; each warp arrives once.
template <class Barriers>
class RingOf {
 public:
  static constexpr int kBarrierBytesPerSlot = 16;

  __device__ RingOf(ptx::Shared barriers, ptx::Shared data, int slot_bytes, int slots)
      : barriers_(barriers), data_(data), slot_bytes_(slot_bytes), slots_(slots) {}

  __device__ static void init_slot(ptx::Shared barriers, unsigned slot, int filling_warps, int reading_warps) {
    Barriers::init(barriers + slot * kBarrierBytesPerSlot, filling_warps);
    Barriers::init(barriers + slot * kBarrierBytesPerSlot + 8, reading_warps);
  }

  [[nodiscard]] __device__ ptx::Shared slot() const { return data_ + index_ * slot_bytes_; }
  [[nodiscard]] __device__ ptx::Shared filled() const { return barriers_ + index_ * kBarrierBytesPerSlot; }
  [[nodiscard]] __device__ ptx::Shared released() const { return filled() + 8; }
  [[nodiscard]] __device__ ptx::Shared end() const { return data_ + slots_ * slot_bytes_; }
  [[nodiscard]] __device__ int index() const { return index_; }

  /// The same ring, seen from further into each slot.
  [[nodiscard]] __device__ RingOf shifted(int bytes) const { return {barriers_, data_ + bytes, slot_bytes_, slots_}; }

  // For warps that fill.
  __device__ void wait_released() const { Barriers::wait(released(), lap_ ^ 1); }
  __device__ void publish() const { Barriers::arrive(filled()); }

  /// The slot counts as filled once the warp's copy_async calls have landed too.
  __device__ void publish_copies() const {
    ptx::barrier_track_copies(filled());
    publish();
  }

  // For warps that read.
  [[nodiscard]] __device__ bool is_filled() const { return ptx::barrier_test(filled(), lap_); }
  __device__ void wait_filled() const { Barriers::wait(filled(), lap_); }
  __device__ void release() const { Barriers::arrive(released()); }
  __device__ void release_with(const RingOf& other) const { Barriers::arrive(released(), other.released()); }

  /// Where the warp has itself loaded what TMA wrote. An arrival does not wait for loads, so TMA could overtake them.
  __device__ void release_after_loads() const {
    ptx::fence_async_proxy();
    release();
  }

  __device__ void advance() {
    if (++index_ == slots_) {
      index_ = 0;
      lap_ ^= 1;
    }
  }

  /// Advances by no more than its size. The reduction tells the compiler that the ring's state is still uniform.
  __device__ void skip(int count) {
    index_ += __reduce_max_sync(~0U, count);
    lap_ ^= index_ >= slots_ ? 1 : 0;
    index_ -= index_ >= slots_ ? slots_ : 0;
  }

 private:
  ptx::Shared barriers_;
  ptx::Shared data_;
  int slot_bytes_;
  int slots_;
  int index_ = 0;
  std::uint32_t lap_ = 0;
};

using Ring = RingOf<WarpBarriers>;

}  // namespace blockscale::cuda
