// The endings that are not plain take a run of a row at a time. Threads trade their finished pairs until each has one.
#pragma once

#include "cuda/common/endings.cuh"
#include "cuda/sm90/sums.cuh"
#include "cuda/sm90/tile.cuh"

namespace blockscale::cuda::sm90 {

inline constexpr int kRunOctets = 4;  ///< These give a run to each thread.

/// A thread's finished pairs of adjacent columns: two for each octet.
using TilePairs = std::array<std::uint32_t, kMaxTokens / kOctet * 2>;

/// Removes the pairs of the first octets. The rest move up, since registers cannot be indexed.
__device__ __forceinline__ RunPairs take_first(TilePairs& pairs) {
  RunPairs first;
#pragma unroll
  for (std::size_t i = 0; i < pairs.size(); ++i) (i < first.size() ? first[i] : pairs[i - first.size()]) = pairs[i];
  return first;
}

/// Exchanges the low `Bits` of a word's index with as many of its lane's, from bit `LaneBit` on.
template <int Bits, int LaneBit>
__device__ __forceinline__ void transpose(RunPairs& words) {
#pragma unroll
  for (int bit = 1; bit < 1 << Bits; bit *= 2) {
    const bool upper = (threadIdx.x & bit << LaneBit) != 0;
#pragma unroll
    for (int i = 0; i < kRunLength / 2; ++i) {
      if ((i & bit) != 0) continue;
      const std::uint32_t traded = __shfl_xor_sync(~0U, upper ? words[i] : words[i | bit], bit << LaneBit);
      words[i] = upper ? traded : words[i];
      words[i | bit] = upper ? words[i | bit] : traded;
    }
  }
}

/// A warp has 16 columns of 32 tokens, and its neighbour has the rest of their blocks.
__device__ __forceinline__ FinishedRun run_of_tokens(const Tile& tile, RunPairs pairs, const OctetShare& share,
                                                     int done) {
  const unsigned thread = multiplier_thread();
  transpose<3, 2>(pairs);
  const auto index = static_cast<int>(thread % 32 / 4);
  const int token = share[done + index / 2] * kOctet + first_owned_token(thread) + index % 2;
  const auto column = static_cast<int>(thread / 32 * kRunLength);
  return {pairs, tile.tokens.first + token, tile.weights.first + column,
          token >= tile.skipped && token < tile.tokens.count && column < tile.weights.count};
}

/// All multipliers call it.
__device__ __forceinline__ float from_other_warp(float amax) {
  auto* const places = shared_at<std::uint16_t>(kAmaxPlace);
  ptx::sync_threads<kMultipliers>();  // until the last ones have been read
  places[multiplier_thread()] = BFloat16::narrow(amax);
  ptx::sync_threads<kMultipliers>();
  return BFloat16::widen(places[multiplier_thread() ^ 32]);
}

/// Where a and b are exchanged, four lanes have two rows of 32 columns.
__device__ __forceinline__ FinishedRun run_of_columns(const Tile& tile, const RunPairs& pairs, const OctetShare& share,
                                                      int done) {
  const unsigned thread = multiplier_thread();
  RunPairs by_lane;
#pragma unroll
  for (int i = 0; i < kRunLength / 2; ++i) by_lane[i / 2 % 2 * 4 + i % 2 * 2 + i / 4] = pairs[i];
  transpose<2, 0>(by_lane);
  const auto row = static_cast<int>(natural_row(thread, thread / 2 % 2));
  const int column = share[done] * kOctet + static_cast<int>(thread % 2) * kRunLength;
  return {by_lane, tile.weights.first + row, tile.tokens.first + column,
          row < tile.weights.count && column < tile.tokens.count};
}

/// `next_pairs(done)` gives the pairs of the share's four octets after that many. It is one loop for all widths.
template <bool Exchanged, class NextPairs>
__device__ __forceinline__ void store_runs(const Tile& tile, const OctetShare& share, NextPairs next_pairs) {
#pragma unroll 1
  for (int done = 0; share[done] * kOctet < tile.tokens.count; done += kRunOctets) {
    const RunPairs pairs = next_pairs(done);
    const FinishedRun run =
        Exchanged ? run_of_columns(tile, pairs, share, done) : run_of_tokens(tile, pairs, share, done);
    store_run(tile.epilogue(), run,
              [](float amax) { return Exchanged ? __shfl_xor_sync(~0U, amax, 1) : from_other_warp(amax); });
  }
}

}  // namespace blockscale::cuda::sm90
