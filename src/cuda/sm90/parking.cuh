// The sums of a tile that cannot be stored straight from registers.
#pragma once

#include "cuda/sm90/sums.cuh"
#include "cuda/sm90/tile.cuh"

namespace blockscale::cuda::sm90 {

/// Where a thread's sums wait for their store: in local memory, or for a cluster, where a block has one tile, in the
/// shared memory that the rings have left.
class Parking {
 public:
  static constexpr int kAtOnce = 4;

  using Local = std::array<float4, kMaxTokens / kOctet>;

  __device__ Parking(Local& local, const Params& params) : local_(local), cluster_(params.cluster) {}

  __device__ static float4* shared(int octet) {
    return shared_at<float4>(0) + multiplier_thread() + octet * kMultipliers;
  }

  template <int Tokens>
  __device__ __forceinline__ void park(const Sums<Tokens>& sums) const {
    const auto copy = [&](float4* to, int stride) {
#pragma unroll
      for (int i = 0; i < Tokens / kOctet; ++i)
        to[i * stride] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    };
    if (cluster_ == 1) return copy(local_.data(), 1);
    ptx::sync_threads<kMultipliers>();  // until both warpgroups are done with the rings
    copy(shared(0), kMultipliers);
  }

  /// Those of the next few octets of a share. Past the last of the `octets`, it repeats that one.
  [[nodiscard]] __device__ __forceinline__ auto read(const OctetShare& share, int done, int octets) const {
    std::array<Sums<kOctet>, kAtOnce> sums;
    const ptx::Shared start = ptx::shared_address(shared(0));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int octet = min(share[done + i], octets - 1);
      const float4 own =
          cluster_ == 1 ? local_[octet] : bits_as<float4>(ptx::load_shared_16(start + octet * kOctetStep));
      sums[i] = {own.x, own.y, own.z, own.w};
    }
    return sums;
  }

  static constexpr int kOctetStep = kMultipliers * sizeof(float4);  ///< In shared memory.

 private:
  Local& local_;
  const std::uint8_t& cluster_;
};

/// For a cluster of up to `Blocks`. Reads are slow, so eight are on their way at once.
template <int Blocks, class Take>
__device__ __forceinline__ void add_up_share(int octets, const OctetShare& share, Take take) {
  constexpr int kAtOnce = 8 / Blocks;
  const ptx::Shared start = ptx::shared_address(Parking::shared(0));
#pragma unroll 1
  for (int done = 0; share[done] < octets; done += kAtOnce) {
    std::array<std::array<float4, Blocks>, kAtOnce> parts{};
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      const ptx::Shared from = ptx::in_block(start, min(block, share.blocks - 1));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if ((block <= Blocks / 2 || block < share.blocks) && share[done + i] < octets)
          parts[i][block] = ptx::load_cluster_16(from + share[done + i] * Parking::kOctetStep);
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      float4 total = parts[i][0];
#pragma unroll
      for (int block = 1; block < Blocks; ++block) {
        const float4 part = parts[i][block];
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      if (share[done + i] < octets) take(share[done + i], total);
    }
  }
}

/// A block of a cluster calls take(octet, total) for its share of octets. All blocks' sums are added in their order.
/// Together a warp's lanes return the strains of that warp in each block, which travel as one more octet.
template <bool Repairs, class Take>
__device__ __forceinline__ std::uint32_t add_up_cluster(int octets, const OctetShare& share, std::uint32_t strain,
                                                        Take take) {
  float4* const strains = Parking::shared(octets);
  if (Repairs) strains->x = bits_as<float>(__reduce_max_sync(~0U, strain));
  ptx::release_shared_to_cluster();
  ptx::cluster_arrive_relaxed();
  ptx::cluster_wait();
  const int watched = min(static_cast<int>(threadIdx.x % 32), share.blocks - 1);
  if (Repairs)
    strain = bits_as<std::uint32_t>(ptx::load_cluster_16(ptx::in_block(ptx::shared_address(strains), watched)).x);
  static_assert(plan::kMaxCluster == 8);
  share.blocks == 2   ? add_up_share<2>(octets, share, take)
  : share.blocks <= 4 ? add_up_share<4>(octets, share, take)
                      : add_up_share<8>(octets, share, take);
  return strain;
}

/// Stores a share of octets. It is one loop, so that it need not be compiled for each width.
template <class Store>
__device__ __forceinline__ void store_parked(const Store& store, DType dtype, const Parking& parked, int octets,
                                             const OctetShare& share) {
  with_dtype(dtype, [&]<class Out>(Out) {
    auto next = parked.read(share, 0, octets);
#pragma unroll 1
    for (int done = 0; share[done] < octets; done += Parking::kAtOnce) {
      const auto sums = next;
      next = parked.read(share, done + Parking::kAtOnce, octets);
#pragma unroll
      for (int i = 0; i < Parking::kAtOnce; ++i) {
        if (share[done + i] < octets) store.template general<Out>(share[done + i], sums[i]);
      }
    }
  });
}

}  // namespace blockscale::cuda::sm90
