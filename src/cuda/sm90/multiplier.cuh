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
      const Staging<plan::uses_fp8_cores(S)> staging(summed, plan::uses_fp8_cores(S) ? weights : tokens);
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

/// A block of a cluster replaces its sums of its share of octets by all blocks' total, added in their order.
/// It returns the greatest of their strains, which travel as one more octet.
template <bool Repairs>
__device__ __forceinline__ std::uint32_t add_up_cluster(int octets, const OctetShare& share, std::uint32_t strain) {
  constexpr int kAtOnce = 8;
  float4* const parked = Parking::shared(0);
  const auto read = [start = ptx::shared_address(parked)](int octet, int block) {
    return ptx::load_cluster_16(start + octet * Parking::kOctetStep, block);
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
  std::uint32_t unfit = unfit_rows(product, columns);
  if (unfit != 0 && is_staged(tile)) unfit = ~0U;  // their neighbours' sums are gone
#pragma unroll 1
  for (int t = tile.skipped + warp % 2; t < tile.tokens.count; t += 2) {
    const std::uint32_t chosen = flags != nullptr && flags[t] != 0 ? ~0U : unfit;
    if (chosen == 0 || t / kOctet % tile.params.cluster != static_cast<int>(ptx::block_in_cluster())) continue;
    const int m = tile.tokens.first + t;
    const int source = tile.params.experts.source_of(m);
    const float sum = sum_again(product, columns, chosen, 0, [&](int k) { return product.a.value(source, k); });
    // Opaque, or all that any ending needs would be held in registers throughout.
    const Epilogue epilogue = part_of(tile.params.groups[ptx::opaque(tile.group_index)].product.epilogue,
                                      tile.params.experts.epilogue, tile.expert);
    store_columns(epilogue, m, columns.first, lane < columns.count && (chosen >> lane & 1) != 0, sum,
                  epilogue.column(columns.first + min(lane, columns.count - 1)), epilogue.row(m));
  }
}

/// Whatever sum_tile has left to do. Returns the greatest strain in the cluster.
template <Scheme S>
__device__ __forceinline__ std::uint32_t finish_tile(const Tile& tile, const TileState& state, const Ring& ring,
                                                     std::uint32_t strain) {
  constexpr bool kExchanged = plan::uses_fp8_cores(S);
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
  constexpr bool kExchanged = plan::uses_fp8_cores(S);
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
