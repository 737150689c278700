// What the multiplier warpgroups do with a tile: sum it, add up a cluster's parts of K, and store it.
#pragma once

#include "cuda/sm90/block_scaled_loop.cuh"
#include "cuda/sm90/buffered_store.cuh"
#include "cuda/sm90/decoding_loop.cuh"
#include "cuda/sm90/direct_store.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/folding_loop.cuh"
#include "cuda/sm90/fp8_loop.cuh"
#include "cuda/sm90/parking.cuh"
#include "cuda/sm90/repair.cuh"

namespace blockscale::cuda::sm90 {

template <Scheme S, int Tokens>
using LoopOf = std::conditional_t<
    plan::is_fp8_pair(S), Fp8Loop<S, Tokens>,
    std::conditional_t<plan::decodes_fp8_blocks(S), BlockScaledLoop<S, Tokens>,
                       std::conditional_t<plan::folds_scales(S), FoldingLoop<S, Tokens>, DecodingLoop<S, Tokens>>>>;

/// What a thread has of a tile before and after the main loop.
template <Scheme S>
struct TileState {
  StowedTile stowed;
  DirectStore<plan::is_fp8_pair(S)> store;
  HeldTerms held;
  Parking parking;
};

/// wgmma's width is part of the instruction, so each width has its own code. This finds it by bisection.
/// No sum leaves here in a register: ptxas could not place those to suit every width, and would serialize wgmma.
template <Scheme S, int Fewest, int Most>
__device__ __forceinline__ std::uint32_t sum_tile(const Tile& tile, Ring& weights, Ring& tokens, TileState<S>& state) {
  constexpr int kStep = traits_of(S).width_step;
  constexpr int kMiddle = (Fewest + Most) / 2;
  if constexpr (Fewest == Most) {
    constexpr int kTokens = Most * kStep;
    LoopOf<S, kTokens> loop(tile, multiplier_thread());
    loop.run(weights, tokens);
    if (const Way way = state.stowed.way(); way.is_direct()) {
      std::array<float, 2> factors = state.store.factors(state.held);
      if (!way.is_bare() || way.is_staged()) {
        const Tile summed = state.stowed.tile();
        const Staging<plan::is_fp8_pair(S)> staging(summed, plan::is_fp8_pair(S) ? weights : tokens);
        if (is_staged(summed)) state.store.stage_at(staging.start());
        if (!summed.group.bare) {
          StoreOf<S>(summed, state.held, staging, multiplier_thread()).template scale<kTokens>(loop.sums);
          factors.fill(1.0F);
        }
      }
      if constexpr (plan::is_fp8_pair(S)) {
        if (way.is_buffered()) {
          const BufferedStore buffer(weights, multiplier_thread());
          state.store.is_half() ? buffer.write<kTokens, true>(loop.sums, factors)
                                : buffer.write<kTokens, false>(loop.sums, factors);
          buffer.send<kTokens>(state.stowed.tile());
          return 0;
        }
      }
      state.store.template store<kTokens, kStep>(loop.sums, factors);
    } else {
      state.parking.template park<kTokens>(loop.sums);
    }
    return loop.strain();
  } else if (tile.tokens.count <= kMiddle * kStep) {
    return sum_tile<S, Fewest, kMiddle>(tile, weights, tokens, state);
  } else {
    return sum_tile<S, kMiddle + 1, Most>(tile, weights, tokens, state);
  }
}

/// Where a and b are exchanged, the staged octets of a block must be adjacent.
template <Scheme S>
__device__ __forceinline__ OctetShare share_of(const Params& params, Way way) {
  return {params.cluster, plan::is_fp8_pair(S) && way.is_staged() ? 2 : 0};
}

/// Adds up a cluster's parts of K. Together the threads return the strains of the whole cluster.
template <Scheme S>
__device__ __forceinline__ std::uint32_t join_parts(const Params& params, TileState<S>& state, std::uint32_t strain) {
  const std::array factors = state.store.factors(state.held);
  const Way way = state.stowed.way();
  if (way.is_staged())
    state.store.stage_at(__cvta_shared_to_generic(Staging<plan::is_fp8_pair(S)>::start_in_cluster()));
  strain = add_up_cluster<plan::may_need_repair(S)>(
      ceil_div(state.stowed.token_count(), kOctet), share_of<S>(params, way), strain, [&](int octet, float4 total) {
        way.is_bare() ? state.store.store(octet, total, factors) : void(*Parking::shared(octet) = total);
      });
  ptx::cluster_arrive_relaxed();
  return strain;
}

/// For sums that are parked, or results that are staged.
template <Scheme S>
__device__ __forceinline__ void finish_tile(const TileState<S>& state, Way way, Ring& ring) {
  constexpr bool kExchanged = plan::is_fp8_pair(S);
  const Tile tile = state.stowed.tile();
  const OctetShare share = share_of<S>(tile.params, way);
  const Staging<kExchanged> staging(tile, ring);
  if (way.is_parked()) {
    store_parked(StoreOf<S>(tile, state.held, staging, multiplier_thread()), tile.group.product.epilogue.dtype,
                 state.parking, ceil_div(tile.tokens.count, kOctet), share);
  }
  if (way.is_staged()) staging.finish(tile, share);
  staging.release(tile, ring);
  ring.skip(staging_slots<kExchanged>(tile));
}

/// Returns the strain of the weights that the thread decoded, or kUnfitTokens.
template <Scheme S, bool Converts>
__device__ __forceinline__ std::uint32_t multiply_tile(const Tile& tile, Ring& weights, Ring& tokens) {
  constexpr bool kExchanged = plan::is_fp8_pair(S);
  Parking::Local local;
  const bool in_cluster = tile.params.cluster > 1;
  TileState<S> state{
      StowedTile(tile), {tile, multiplier_thread()}, {tile, multiplier_thread(), kExchanged}, {local, tile.params}};
  TokenTerms(tile).stage(tile, multiplier_thread(), kExchanged);
  constexpr int kWidths = ceil_div(Converts ? plan::kNarrowTokens : traits_of(S).widest, traits_of(S).width_step);
  std::uint32_t strain = sum_tile<S, 1, kWidths>(tile, weights, tokens, state);
  if (Converts && plan::may_need_repair(S) && *shared_at<bool>(kFlaggedPlace)) strain = kUnfitTokens;
  if (in_cluster) strain = join_parts<S>(tile.params, state, strain);
  if (const Way way = state.stowed.way(); way.is_staged() || way.is_parked())
    finish_tile<S>(state, way, kExchanged ? weights : tokens);
  __syncwarp();
  if (in_cluster) ptx::cluster_wait();  // no block may leave while another reads its sums
  return strain;
}

}  // namespace blockscale::cuda::sm90
