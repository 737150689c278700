// What the multiplier warpgroups do with a tile: sum it, add up a cluster's parts of K, and store it.
#pragma once

#include "cuda/sm90/block_scaled_loop.cuh"
#include "cuda/sm90/decoding_loop.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/folding_loop.cuh"
#include "cuda/sm90/fp8_loop.cuh"
#include "cuda/sm90/parking.cuh"

namespace blockscale::cuda::sm90 {

template <Scheme S, int Tokens>
using LoopOf = std::conditional_t<
    plan::is_fp8_pair(S), Fp8Loop<S, Tokens>,
    std::conditional_t<plan::decodes_fp8_blocks(S), BlockScaledLoop<S, Tokens>,
                       std::conditional_t<plan::folds_scales(S), FoldingLoop<S, Tokens>, DecodingLoop<S, Tokens>>>>;

/// What a thread has of a tile before and after the main loop.
struct TileState {
  StowedTile stowed;
  HeldTerms held;
  Parking parking;
  bool direct;
};

/// wgmma's width is part of the instruction, so each width has its own code. This finds it by bisection.
/// No sum leaves here in a register: ptxas could not place those to suit every width, and would serialize wgmma.
template <Scheme S, int Fewest = 1, int Most = traits_of(S).widest / traits_of(S).width_step>
__device__ __forceinline__ std::uint32_t sum_tile(const Tile& tile, Ring& weights, Ring& tokens, TileState& state) {
  constexpr int kStep = traits_of(S).width_step;
  constexpr int kMiddle = (Fewest + Most) / 2;
  if constexpr (Fewest == Most) {
    constexpr int kTokens = Most * kStep;
    LoopOf<S, kTokens> loop(tile, multiplier_thread());
    loop.run(weights, tokens);
    if (state.direct) {
      const Tile summed = state.stowed.tile();
      const Staging<plan::is_fp8_pair(S)> staging(summed, plan::is_fp8_pair(S) ? weights : tokens);
      StoreOf<S>(summed, state.held, staging, multiplier_thread()).template direct<kTokens, kStep>(loop.sums);
    } else {
      state.parking.park<kTokens>(loop.sums);
    }
    return loop.strain();
  } else if (tile.tokens.count <= kMiddle * kStep) {
    return sum_tile<S, Fewest, kMiddle>(tile, weights, tokens, state);
  } else {
    return sum_tile<S, kMiddle + 1, Most>(tile, weights, tokens, state);
  }
}

/// Whatever sum_tile has left to do. Together the threads return the strains of the whole cluster.
template <Scheme S>
__device__ __forceinline__ std::uint32_t finish_tile(const Tile& tile, const TileState& state, const Ring& ring,
                                                     std::uint32_t strain) {
  constexpr bool kExchanged = plan::is_fp8_pair(S);
  const int cluster = tile.params.cluster;
  const int octets = ceil_div(tile.tokens.count, kOctet);
  const OctetShare share{cluster, kExchanged && is_staged(tile) ? 2 : 0};  // there a block's octets must be adjacent
  if (cluster > 1) {
    strain = add_up_cluster<plan::may_need_repair(S)>(octets, share, strain);
    ptx::cluster_arrive_relaxed();
  }
  const Staging<kExchanged> staging(tile, ring);
  if (!tile.group.direct) {
    store_parked(StoreOf<S>(tile, state.held, staging, multiplier_thread()), tile.group.product.epilogue.dtype,
                 state.parking, octets, share);
  }
  if (is_staged(tile)) staging.finish(tile, share);
  staging.release(tile, ring);
  __syncwarp();
  if (cluster > 1) ptx::cluster_wait();  // no block may leave while another reads its sums
  return strain;
}

/// Returns the strain of the weights that the thread decoded.
template <Scheme S>
__device__ __forceinline__ std::uint32_t multiply_tile(const Tile& tile, Ring& weights, Ring& tokens) {
  constexpr bool kExchanged = plan::is_fp8_pair(S);
  Parking::Local local;
  TileState state{StowedTile(tile), {tile, multiplier_thread(), kExchanged}, {local, tile.params}, tile.group.direct};
  const bool finished = state.direct && !is_staged(tile);
  TokenTerms(tile).stage(tile, multiplier_thread(), kExchanged);
  const std::uint32_t strain = sum_tile<S>(tile, weights, tokens, state);
  if (finished) return strain;
  Ring& ring = kExchanged ? weights : tokens;
  const Tile summed = state.stowed.tile();
  const std::uint32_t greatest = finish_tile<S>(summed, state, ring, strain);
  ring.skip(staging_slots<kExchanged>(summed));
  return greatest;
}

}  // namespace blockscale::cuda::sm90
