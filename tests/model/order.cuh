// Finds accesses that nothing orders, however the warps happen to be timed.
//
// The model does each instruction's work at once. But every access is stamped with its place on a timeline, and a warp
// has a clock of how far it knows each timeline to have come. Barriers carry clocks from those who arrive to those who
// wait. An access is an error unless the clock covers every earlier one that conflicts with it.
#pragma once

#undef NDEBUG  // in any build, the model reports as a failed assertion does

#include <array>
#include <cassert>

#include "cuda/common/ptx.cuh"

namespace blockscale::model {

using cuda::ptx::Shared;

/// Prints the message, with the block and thread, and fails the kernel. When many threads assert at once the driver
/// often prints nothing, so all but the first hold back for a second.
__device__ __noinline__ inline void fail(const char* message) {
  static int failures = 0;
  const int milliseconds = atomicAdd(&failures, 1) == 0 ? 0 : 1000;
  for (int i = 0; i < milliseconds; ++i) __nanosleep(1'000'000);
  __assert_fail(message, "the Blackwell model", 0, "");
}

__device__ __forceinline__ void require(bool condition, const char* message) {
  if (!condition) fail(message);
}

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % 32); }
__device__ __forceinline__ int warp() { return static_cast<int>(threadIdx.x / 32); }

inline constexpr int kWarps = 12;
inline constexpr int kBarriers = 28;

// The first timeline of each kind.
inline constexpr int kOrdinary = 0;              ///< A warp's loads and stores, counted in arrivals.
inline constexpr int kProducts = kWarps;         ///< Its tcgen05.mma and tcgen05.cp, which run in order.
inline constexpr int kTensorLoads = 2 * kWarps;  ///< Its tcgen05.ld.
inline constexpr int kCopies = 3 * kWarps;       ///< What TMA copies for one barrier.
inline constexpr int kTimelines = kCopies + kBarriers;

using Clock = std::array<std::uint32_t, kTimelines>;

struct Stamp {
  std::uint32_t timeline : 6;
  std::uint32_t time : 26;  ///< 0 for never.

  __device__ static Stamp of(int timeline, std::uint32_t time) { return {static_cast<std::uint32_t>(timeline), time}; }
};

/// An instruction, and what its warp knew then.
struct Access {
  Stamp stamp;
  const Clock& clock;

  [[nodiscard]] __device__ bool follows(Stamp earlier) const { return earlier.time <= clock[earlier.timeline]; }
};

/// The last accesses to a piece of memory.
struct History {
  Stamp written;
  std::array<Stamp, kWarps> read_by;

  __device__ void read(const Access& access) {
    const Stamp last = written;
    require(last.time != 0 && access.follows(last), "missing wait: a read does not follow the write before it");
    read_by[warp()] = access.stamp;
  }

  __device__ void write(const Access& access) {
    bool idle = access.follows(written);
    for (const Stamp read : read_by) idle &= access.follows(read);
    require(idle, "missing wait: a write does not follow the accesses before it");
    written = access.stamp;
  }
};

/// A block's state. It starts as zeros. Whole warps call its functions, all but init_barrier.
class Order {
 public:
  static constexpr unsigned kPieceBytes = 512;

  [[nodiscard]] __device__ History& history_of(Shared address) { return shared_[address / kPieceBytes]; }

  __device__ void begin() { own().known[kOrdinary + warp()] = 1; }

  [[nodiscard]] __device__ Access ordinary() {
    return {Stamp::of(kOrdinary + warp(), own().known[kOrdinary + warp()]), own().known};
  }

  /// Of tcgen05.mma or tcgen05.cp.
  [[nodiscard]] __device__ Access product() {
    return {Stamp::of(kProducts + warp(), tick(own().fenced[kProducts + warp()])), own().fenced};
  }

  [[nodiscard]] __device__ Access tensor_load() {
    return {Stamp::of(kTensorLoads + warp(), tick(own().fenced[kTensorLoads + warp()])), own().fenced};
  }

  /// Those who wait for the barrier's present phase will know of it.
  [[nodiscard]] __device__ Access copy(Shared address) {
    Barrier& barrier = barrier_at(address);
    const int timeline = kCopies + index_of(address);
    const std::uint32_t time = from_first_lane([&] { return atomicAdd_block(&barrier.copies, 1) + 1; });
    atomicMax_block(&barrier.clocks[open_parity(address)][timeline], time);
    return {Stamp::of(timeline, time), own().known};
  }

  __device__ void init_barrier(Shared address) {
    barriers_[index_of(address)].address = address;
    barriers_[index_of(address)].made = ordinary().stamp;
  }

  /// Comes just before an arrival. A commit also vouches for the warp's products.
  __device__ void publish(Shared address, bool is_commit) {
    Clock& clock = barrier_at(address).clocks[open_parity(address)];
    if (is_commit) atomicMax_block(&clock[kProducts + warp()], own().fenced[kProducts + warp()]);
    publish(clock);
  }

  __device__ void wait(Shared address, std::uint32_t parity) {
    constexpr int kMostMicroseconds = 2'000'000;
    const Barrier& barrier = barrier_at(address);
    for (int waited = 0; __all_sync(~0U, cuda::ptx::barrier_test(address, parity)) == 0; ++waited) {
      require(waited < kMostMicroseconds, "deadlock: a barrier's phase never ends");
      __nanosleep(1000);
    }
    learn(own().known, barrier.clocks[parity]);
  }

  __device__ void sync_block() {
    publish(block_);
    __syncthreads();
    learn(own().known, block_);
    __syncthreads();
  }

  __device__ void fence_before_sync() {
    own().known[kTensorLoads + warp()] = own().fenced[kTensorLoads + warp()];
    __syncwarp();
  }

  __device__ void fence_after_sync() { learn(own().fenced, own().known); }

 private:
  struct Warp {
    Clock known;
    Clock fenced;  ///< What its tcgen05 instructions may rely on.
  };

  struct Barrier {
    Shared address;
    Stamp made;
    std::uint32_t copies;
    std::array<Clock, 2> clocks;  ///< By the parity of a phase.
  };

  [[nodiscard]] __device__ Warp& own() { return warps_[warp()]; }

  __device__ static int index_of(Shared barrier) { return static_cast<int>(barrier / 8 % kBarriers); }

  [[nodiscard]] __device__ Barrier& barrier_at(Shared address) {
    Barrier& barrier = barriers_[index_of(address)];
    require(barrier.address == address && ordinary().follows(barrier.made), "a barrier is used before its init");
    return barrier;
  }

  /// The phase cannot end meanwhile, for it awaits the caller.
  __device__ static int open_parity(Shared barrier) { return cuda::ptx::barrier_test(barrier, 0) ? 1 : 0; }

  template <class Compute>
  __device__ static std::uint32_t from_first_lane(Compute compute) {
    __syncwarp();
    const std::uint32_t value = lane() == 0 ? compute() : 0;
    __syncwarp();
    return __shfl_sync(~0U, value, 0);
  }

  __device__ static std::uint32_t tick(std::uint32_t& time) {
    return from_first_lane([&] { return ++time; });
  }

  __device__ void publish(Clock& to) {
    __syncwarp();
    for (int i = lane(); i < kTimelines; i += 32) atomicMax_block(&to[i], own().known[i]);
    __threadfence_block();
    tick(own().known[kOrdinary + warp()]);
  }

  __device__ static void learn(Clock& own, const Clock& from) {
    __syncwarp();
    for (int i = lane(); i < kTimelines; i += 32)
      own[i] = max(own[i], static_cast<const volatile std::uint32_t&>(from[i]));
    __syncwarp();
  }

  std::array<Warp, kWarps> warps_;
  std::array<Barrier, kBarriers> barriers_;
  Clock block_;
  std::array<History, 256 * 1024 / kPieceBytes> shared_;
};

}  // namespace blockscale::model
