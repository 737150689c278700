// What the multiplier warpgroups do with a tile: sum it, add up a cluster's parts of K, store it and repair it.
#pragma once

#include "cuda/sm90/block_scaled_loop.cuh"
#include "cuda/sm90/decoding_loop.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/fp8_loop.cuh"

namespace blockscale::cuda::sm90 {

template <Scheme S, int Tokens>
using LoopOf = std::conditional_t<
    plan::uses_fp8_cores(S), Fp8Loop<S, Tokens>,
    std::conditional_t<plan::decodes_fp8_blocks(S), BlockScaledLoop<S, Tokens>, DecodingLoop<S, Tokens>>>;

/// Where sums wait for store_parked, `stride` items an octet: in local memory, or for a cluster, where a block
/// has one tile, in the shared memory that the rings have left.
struct Parking {
  float4* octets;
  int stride;
};

/// wgmma's width is part of the instruction, so each width has its own code. This finds it by bisection.
/// No sum leaves here in a register: ptxas could not place those to suit every width, and would serialize wgmma.
template <Scheme S, int Fewest = 1, int Most = traits_of(S).widest / traits_of(S).width_step, class MakeStore,
          class FindParking>
__device__ __forceinline__ std::uint32_t sum_tile(const Tile& tile, Ring& weights, Ring& tokens, MakeStore make_store,
                                                  FindParking find_parking) {
  constexpr int kStep = traits_of(S).width_step;
  constexpr int kMiddle = (Fewest + Most) / 2;
  if constexpr (Fewest == Most) {
    constexpr int kTokens = Most * kStep;
    LoopOf<S, kTokens> loop(tile, multiplier_thread());
    loop.run(weights, tokens);
    if (tile.group.direct) {
      make_store().template direct<kTokens, kStep>(loop.sums);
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
    return sum_tile<S, Fewest, kMiddle>(tile, weights, tokens, make_store, find_parking);
  } else {
    return sum_tile<S, kMiddle + 1, Most>(tile, weights, tokens, make_store, find_parking);
  }
}

/// Block r of a cluster replaces its sums of octets r, r + blocks and so on by all blocks' total, added in their order.
/// It returns the greatest of their strains, which travel as one more octet.
template <bool Repairs>
__device__ __forceinline__ std::uint32_t add_up_cluster(float4* parked, int octets, int blocks, std::uint32_t strain) {
  constexpr int kAtOnce = 8;
  const auto read = [start = ptx::shared_address(parked)](int octet, int block) {
    return ptx::load_cluster_16(start + octet * kMultipliers * sizeof(float4), block);
  };
  parked[octets * kMultipliers].x = static_cast<float>(strain);
  ptx::cluster_arrive();
  ptx::cluster_wait();
  float greatest = 0;
#pragma unroll 1
  for (int first = static_cast<int>(ptx::block_in_cluster()); first < octets; first += kAtOnce * blocks) {
    std::array<float4, kAtOnce> totals{};
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      std::array<float4, kAtOnce> parts{};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * blocks < octets) parts[i] = read(first + i * blocks, block);
      }
      if (Repairs) greatest = fmaxf(greatest, read(octets, block).x);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        totals[i] = {totals[i].x + parts[i].x, totals[i].y + parts[i].y, totals[i].z + parts[i].z,
                     totals[i].w + parts[i].w};
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * blocks < octets) parked[(first + i * blocks) * kMultipliers] = totals[i];
    }
  }
  return static_cast<std::uint32_t>(greatest);
}

/// Stores every `step`-th octet from `first`. It is one loop, so that it need not be compiled for each width.
template <class Store>
__device__ __forceinline__ void store_parked(const Store& store, DType dtype, const Parking& parked, int octets,
                                             int first, int step) {
  constexpr int kAtOnce = 4;
  const auto read = [&](int octet) {
    std::array<float4, kAtOnce> sums;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sums[i] = parked.octets[min(octet + i * step, octets - 1) * parked.stride];
    return sums;
  };
  with_dtype(dtype, [&]<class Out>(Out) {
    auto next = read(first);
#pragma unroll 1
    for (int octet = first; octet < octets; octet += kAtOnce * step) {
      const auto sums = next;
      next = read(octet + kAtOnce * step);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (octet + i * step < octets) store.template general<Out>(octet + i * step, bits_as<Sums<kOctet>>(sums[i]));
      }
    }
  });
}

/// A warp repairs what it stored of a tile, if it has cause to.
__device__ __forceinline__ void repair_tile(const Tile& tile, bool strained, int cluster) {
  constexpr int kWarpRows = kTileRows / kMultiplierWarps;
  const std::uint8_t* flags = tile.group.token_flags;
  const int token = static_cast<int>(threadIdx.x % 32) * kOctet;
  const bool flagged = flags != nullptr && token < tile.tokens.count &&
                       *reinterpret_cast<const std::uint64_t*>(flags + tile.tokens.first + token) != 0;
  if (__any_sync(~0U, strained || flagged) == 0) return;
  const int first = static_cast<int>(multiplier_thread() / 32) * kWarpRows;
  const auto stored = [&](int m) {
    return (m - tile.tokens.first) / kOctet % cluster == static_cast<int>(ptx::block_in_cluster());
  };
  repair(tile.group.product, tile.tokens, {tile.weights.first + first, min(kWarpRows, tile.weights.count - first)},
         flags, stored);
}

/// Returns the strain of the weights that the thread decoded.
template <Scheme S>
__device__ __forceinline__ std::uint32_t multiply_tile(const Tile& tile, Ring& weights, Ring& tokens, int cluster,
                                                       void* shared, ptx::Shared terms_place) {
  std::array<float4, kMaxTokens / kOctet> local;
  const auto parking = [&] {
    return cluster == 1 ? Parking{local.data(), 1}
                        : Parking{static_cast<float4*>(shared) + multiplier_thread(), kMultipliers};
  };
  const HeldTerms held(tile, multiplier_thread(), plan::uses_fp8_cores(S));
  const TokenTerms token_terms(tile, terms_place);
  token_terms.stage(tile, multiplier_thread(), plan::uses_fp8_cores(S));
  const auto make_store = [&] { return StoreOf<S>(tile, held, token_terms, multiplier_thread()); };
  std::uint32_t strain = sum_tile<S>(tile, weights, tokens, make_store, parking);
  if (!tile.group.direct) {
    const Parking parked = parking();
    const int octets = ceil_div(tile.tokens.count, kOctet);
    if (cluster > 1) {
      strain = add_up_cluster<plan::may_need_repair(S)>(parked.octets, octets, cluster, strain);
      ptx::cluster_arrive_relaxed();
    }
    store_parked(make_store(), tile.group.product.epilogue.dtype, parked, octets,
                 static_cast<int>(ptx::block_in_cluster()), cluster);
    __syncwarp();
    if (cluster > 1) ptx::cluster_wait();  // no block may leave while another reads its sums
  }
  return strain;
}

}  // namespace blockscale::cuda::sm90
