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

/// Where sums wait for their store, `stride` items an octet: in local memory, or for a cluster, where a block
/// has one tile, in the shared memory that the rings have left.
struct Parking {
  float4* octets;
  int stride;

  [[nodiscard]] __device__ Sums<kOctet> operator[](int octet) const {
    const float4 sums = octets[octet * stride];
    return {sums.x, sums.y, sums.z, sums.w};
  }
};

/// wgmma's width is part of the instruction, so each width has its own code. This finds it by bisection.
/// Finished pairs leave here in registers, but no sum does: ptxas could not place those to suit every width, and would
/// serialize wgmma.
template <Scheme S, int Fewest = 1, int Most = traits_of(S).widest / traits_of(S).width_step, class MakeStore,
          class FindParking>
__device__ __forceinline__ std::uint32_t sum_tile(const Tile& tile, Ring& weights, Ring& tokens, MakeStore make_store,
                                                  FindParking find_parking, TilePairs& pairs) {
  constexpr int kStep = traits_of(S).width_step;
  constexpr int kMiddle = (Fewest + Most) / 2;
  if constexpr (Fewest == Most) {
    constexpr int kTokens = Most * kStep;
    LoopOf<S, kTokens> loop(tile, multiplier_thread());
    loop.run(weights, tokens);
    pairs = {};  // or ptxas would keep registers for them throughout the loop
    if (tile.group.direct) {
      make_store().template direct<kTokens, kStep>(loop.sums, pairs);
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
    return sum_tile<S, Fewest, kMiddle>(tile, weights, tokens, make_store, find_parking, pairs);
  } else {
    return sum_tile<S, kMiddle + 1, Most>(tile, weights, tokens, make_store, find_parking, pairs);
  }
}

/// A block of a cluster replaces its sums of its share of octets by all blocks' total, added in their order.
/// It returns the greatest of their strains, which travel as one more octet.
template <bool Repairs>
__device__ __forceinline__ std::uint32_t add_up_cluster(float4* parked, int octets, const OctetShare& share,
                                                        std::uint32_t strain) {
  constexpr int kAtOnce = 8;
  const auto read = [start = ptx::shared_address(parked)](int octet, int block) {
    return ptx::load_cluster_16(start + octet * kMultipliers * sizeof(float4), block);
  };
  parked[octets * kMultipliers].x = static_cast<float>(strain);
  ptx::cluster_arrive();
  ptx::cluster_wait();
  float greatest = 0;
#pragma unroll 1
  for (int done = 0; share[done] < octets; done += kAtOnce) {
    std::array<float4, kAtOnce> totals{};
#pragma unroll 1
    for (int block = 0; block < share.blocks; ++block) {
      std::array<float4, kAtOnce> parts{};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (share[done + i] < octets) parts[i] = read(share[done + i], block);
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
      if (share[done + i] < octets) parked[share[done + i] * kMultipliers] = totals[i];
    }
  }
  return static_cast<std::uint32_t>(greatest);
}

/// Stores a share of octets plainly. It is one loop, so that it need not be compiled for each width.
template <class Store>
__device__ __forceinline__ void store_parked(const Store& store, DType dtype, const Parking& parked, int octets,
                                             const OctetShare& share) {
  constexpr int kAtOnce = 4;
  const auto read = [&](int done) {
    std::array<Sums<kOctet>, kAtOnce> sums;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sums[i] = parked[min(share[done + i], octets - 1)];
    return sums;
  };
  with_dtype(dtype, [&]<class Out>(Out) {
    auto next = read(0);
#pragma unroll 1
    for (int done = 0; share[done] < octets; done += kAtOnce) {
      const auto sums = next;
      next = read(done + kAtOnce);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (share[done + i] < octets) store.template general<Out>(share[done + i], sums[i]);
      }
    }
  });
}

/// Warps repair what their block stored of a tile, if it has cause to. Two share each 32 columns, and take turns.
__device__ __forceinline__ void repair_tile(const Tile& tile, bool strained) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  const std::uint8_t* const flags =
      tile.group.token_flags == nullptr ? nullptr : tile.group.token_flags + tile.expanded_row();
  const bool flagged =
      flags != nullptr && lane * kOctet < tile.tokens.count && reinterpret_cast<const std::uint64_t*>(flags)[lane] != 0;
  const auto warp = static_cast<int>(multiplier_thread() / 32);
  const Rows columns{tile.weights.first + warp / 2 * 32, min(32, tile.weights.count - warp / 2 * 32)};
  if (__any_sync(~0U, strained || flagged) == 0 || columns.count <= 0) return;
  const Product product{tile.a(), tile.b(), tile.epilogue()};
  const Epilogue& epilogue = product.epilogue;
  std::uint32_t unfit = unfit_rows(product, columns);
  if (unfit != 0 && epilogue.ending != Ending::plain) unfit = ~0U;  // their neighbours' sums are gone
#pragma unroll 1
  for (int t = tile.skipped + warp % 2; t < tile.tokens.count; t += 2) {
    const std::uint32_t chosen = flags != nullptr && flags[t] != 0 ? ~0U : unfit;
    if (chosen == 0 || t / kOctet % tile.params.cluster != static_cast<int>(ptx::block_in_cluster())) continue;
    const int m = tile.tokens.first + t;
    const int source = tile.params.experts.source_of(m);
    const float sum = sum_again(product, columns, chosen, 0, [&](int k) { return product.a.value(source, k); });
    store_columns(epilogue, m, columns.first, lane < columns.count && (chosen >> lane & 1) != 0, sum,
                  epilogue.column(columns.first + min(lane, columns.count - 1)), epilogue.row(m));
  }
}

/// Returns the strain of the weights that the thread decoded.
template <Scheme S>
__device__ __forceinline__ std::uint32_t multiply_tile(const Tile& tile, Ring& weights, Ring& tokens,
                                                       ptx::Shared terms_place) {
  constexpr bool kExchanged = plan::uses_fp8_cores(S);
  const int cluster = tile.params.cluster;
  std::array<float4, kMaxTokens / kOctet> local;
  const auto parking = [&] {
    return cluster == 1 ? Parking{local.data(), 1} : Parking{shared_at<float4>(0) + multiplier_thread(), kMultipliers};
  };
  const HeldTerms held(tile, multiplier_thread(), kExchanged);
  const TokenTerms token_terms(tile, terms_place);
  token_terms.stage(tile, multiplier_thread(), kExchanged);
  const auto make_store = [&] { return StoreOf<S>(tile, held, token_terms, multiplier_thread()); };
  TilePairs pairs;
  std::uint32_t strain = sum_tile<S>(tile, weights, tokens, make_store, parking, pairs);
  const Epilogue& epilogue = tile.group.product.epilogue;
  const bool plain = epilogue.ending == Ending::plain;
  if (plain && tile.group.direct) return strain;

  const Parking parked = parking();
  const int octets = ceil_div(tile.tokens.count, kOctet);
  const OctetShare share{cluster, kExchanged && !plain ? 2 : 0};  // there a run's octets must be adjacent
  if (cluster > 1) {
    strain = add_up_cluster<plan::may_need_repair(S)>(parked.octets, octets, share, strain);
    ptx::cluster_arrive_relaxed();
  }
  const auto store = make_store();
  if (plain) {
    store_parked(store, epilogue.dtype, parked, octets, share);
  } else {
    store_runs<kExchanged>(tile, share, [&](int done) {
      if (tile.group.direct) return take_first(pairs);
      std::array<uint2, kRunOctets> finished;
#pragma unroll
      for (int i = 0; i < kRunOctets; ++i) {
        const int octet = min(share[done + i], octets - 1);
        finished[i] = store.pairs(octet, parked[octet]);
      }
      return bits_as<RunPairs>(finished);
    });
  }
  __syncwarp();
  if (cluster > 1) ptx::cluster_wait();  // no block may leave while another reads its sums
  return strain;
}

}  // namespace blockscale::cuda::sm90
