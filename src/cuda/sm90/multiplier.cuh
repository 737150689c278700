// What the multiplier warpgroups do with a tile: sum it, add up a cluster's parts of K, store it and repair it.
#pragma once

#include "cuda/sm90/decoding_loop.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/fp8_loop.cuh"

namespace blockscale::cuda::sm90 {

/// Where sums wait for TileStore::general, `stride` items an octet: in local memory, or for a cluster, where a block
/// has one tile, in the shared memory that the rings have left.
struct Parking {
  float4* octets;
  int stride;
};

/// wgmma's width is part of the instruction, so each width has its own code. This finds it by bisection.
/// No sum leaves here in a register: ptxas could not place those to suit every width, and would serialize wgmma.
template <Scheme S, int Fewest = 1, int Most = kMaxTokens / traits_of(S).width_step, class FindParking>
__device__ __forceinline__ std::uint32_t sum_tile(const Tile& tile, Ring& weights, Ring& tokens, const HeldTerms& terms,
                                                  FindParking find_parking) {
  constexpr int kStep = traits_of(S).width_step;
  constexpr int kMiddle = (Fewest + Most) / 2;
  if constexpr (Fewest == Most) {
    constexpr int kTokens = Most * kStep;
    std::conditional_t<plan::uses_fp8_cores(S), Fp8Loop<S, kTokens>, DecodingLoop<S, kTokens>> loop(
        tile, multiplier_thread());
    loop.run(weights, tokens);
    if (tile.group.direct) {
      TileStore(tile, terms, multiplier_thread()).direct<kTokens, kStep>(loop.sums);
    } else {
      const Parking parking = find_parking();
      if (parking.stride != 1) ptx::sync_threads<kMultipliers>();  // until both warpgroups are done with the rings
#pragma unroll
      for (int i = 0; i < kTokens / kOctet; ++i) {
        parking.octets[i * parking.stride] = {loop.sums[4 * i], loop.sums[4 * i + 1], loop.sums[4 * i + 2],
                                              loop.sums[4 * i + 3]};
      }
    }
    return loop.strain();
  } else if (tile.tokens.count <= kMiddle * kStep) {
    return sum_tile<S, Fewest, kMiddle>(tile, weights, tokens, terms, find_parking);
  } else {
    return sum_tile<S, kMiddle + 1, Most>(tile, weights, tokens, terms, find_parking);
  }
}

/// Block r of a cluster replaces its sums of octets r, r + blocks and so on by all blocks' total, added in their order.
__device__ __forceinline__ void add_up_cluster(float4* parked, int octets, int blocks) {
  constexpr int kAtOnce = 4;
  const ptx::Shared start = ptx::shared_address(parked);
  ptx::cluster_arrive();
  ptx::cluster_wait();
#pragma unroll 1
  for (int first = static_cast<int>(ptx::block_in_cluster()); first < octets; first += kAtOnce * blocks) {
    std::array<float4, kAtOnce> totals{};
#pragma unroll 2
    for (int block = 0; block < blocks; ++block) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * blocks >= octets) continue;
        const float4 part = ptx::load_cluster_16(start + (first + i * blocks) * kMultipliers * sizeof(float4), block);
        totals[i] = {totals[i].x + part.x, totals[i].y + part.y, totals[i].z + part.z, totals[i].w + part.w};
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * blocks < octets) parked[(first + i * blocks) * kMultipliers] = totals[i];
    }
  }
}

/// A warp repairs its rows of a stored tile, if it has cause to.
__device__ __forceinline__ void repair_tile(const Tile& tile, bool strained) {
  constexpr int kWarpRows = kTileRows / kMultiplierWarps;
  const std::uint8_t* flags = tile.group.token_flags;
  const int token = static_cast<int>(threadIdx.x % 32) * kOctet;
  const bool flagged = flags != nullptr && token < tile.tokens.count &&
                       *reinterpret_cast<const std::uint64_t*>(flags + tile.tokens.first + token) != 0;
  if (__any_sync(~0U, strained || flagged) == 0) return;
  const int first = static_cast<int>(multiplier_thread() / 32) * kWarpRows;
  repair(tile.group.product, tile.tokens, {tile.weights.first + first, min(kWarpRows, tile.weights.count - first)},
         flags);
}

/// Returns the strain of the weights that the thread decoded.
template <Scheme S>
__device__ __forceinline__ std::uint32_t multiply_tile(const Tile& tile, Ring& weights, Ring& tokens, int cluster,
                                                       void* shared) {
  std::array<float4, kMaxTokens / kOctet> local;
  const auto parking = [&] {
    return cluster == 1 ? Parking{local.data(), 1}
                        : Parking{static_cast<float4*>(shared) + multiplier_thread(), kMultipliers};
  };
  const HeldTerms terms(tile, multiplier_thread());
  const std::uint32_t strain = sum_tile<S>(tile, weights, tokens, terms, parking);
  if (!tile.group.direct) {
    const Parking parked = parking();
    if (cluster > 1) add_up_cluster(parked.octets, ceil_div(tile.tokens.count, kOctet), cluster);
    TileStore(tile, terms, multiplier_thread())
        .general(parked.octets, parked.stride, static_cast<int>(ptx::block_in_cluster()), cluster);
    if (cluster > 1) {
      // No block may leave while another reads its sums, or repair an element before it is stored.
      __syncwarp();
      ptx::cluster_arrive();
      ptx::cluster_wait();
    }
  }
  return strain;
}

}  // namespace blockscale::cuda::sm90
