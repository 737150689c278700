// The two ways in which the narrow kernel quantizes tokens to MXFP8. plan::sm80::rounds_stages chooses between them.
#pragma once

#include "cuda/sm80/rounding.cuh"
#include "cuda/sm80/tokens.cuh"

namespace blockscale::cuda::sm80 {

/// Rounds the stage that a warp is about to multiply, in its slot. A lane's run of a token is one block, and no other
/// lane reads it. Returns a bit for each token that this lane could not round.
template <int Octets>
__device__ __forceinline__ std::uint32_t round_stage(const TokenSlots<16, Octets>& slots, int tokens, Rule rule) {
  std::uint32_t unfit = 0;
#pragma unroll 1
  for (int octet = 0; octet < Octets; ++octet) {
    std::array<uint4, 4> pieces;
#pragma unroll
    for (int i = 0; i < 4; ++i) pieces[i] = slots.read(octet, i);
    const auto [front, back] = bits_as<std::array<RunPairs, 2>>(pieces);
    auto pairs = bits_as<std::array<std::uint32_t, kRunLength>>(pieces);
    if (!round_to_mxfp8(pairs, larger_magnitude(amax_of(front), amax_of(back)), rule))
      unfit |= 1U << octet * plan::kOctet;
    pieces = bits_as<decltype(pieces)>(pairs);
#pragma unroll
    for (int i = 0; i < 4; ++i) slots.write(octet, i, pieces[i]);
  }
  return unfit << threadIdx.x % 32 / 4 & ((1U << tokens) - 1);
}

/// Rounds all tokens at the start. The blocks of a cluster share that work, and write its result to the workspace, from
/// which they then read as from an expansion. Clusters that have the same place there write the same bytes, so none
/// waits for another.
///
/// All of a block's threads call it. Together they return a bit for each token that could not be rounded.
/// They call `meanwhile` once their first loads are on their way.
template <class Meanwhile>
__device__ __forceinline__ std::uint32_t quantize_tokens(const Params& params, const Work& work, Meanwhile meanwhile) {
  const auto& [input, rule] = params.quantizing;
  const Matrix& a = work.group.product.a;
  const unsigned row_runs = a.cols / kRunLength;
  const unsigned runs = a.rows * row_runs;
  const unsigned threads = params.cluster * 32 * kNarrowWarps;
  const unsigned thread = ptx::block_in_cluster() * 32 * kNarrowWarps + threadIdx.x;
  auto* const values = const_cast<std::uint8_t*>(work.values);
  auto* const unfit_of_warp = reinterpret_cast<std::uint32_t*>(values + std::int64_t{runs} * sizeof(RunPairs));

  const auto place_of = [&](unsigned index) {
    const unsigned row = params.by_row_runs.divide(index);
    return int2{static_cast<int>((index - row * row_runs) * kRunLength), static_cast<int>(row)};
  };
  std::array<std::array<uint4, 2>, kRunsAtOnce> held;
  const auto load = [&](unsigned first) {
#pragma unroll
    for (int i = 0; i < kRunsAtOnce; ++i) {
      const auto [col, row] = place_of(first + i * threads);
      const auto* const from = reinterpret_cast<const uint4*>(a.codes + row * a.code_stride + input.offset(col) * 2);
      held[i] = row < a.rows ? std::array{from[0], from[1]} : std::array<uint4, 2>{};
    }
  };
  load(thread);
  meanwhile();
  std::uint32_t unfit = 0;
#pragma unroll 1
  for (unsigned first = __shfl_sync(~0U, thread, 0), done = 0; first < runs; first += threads) {
    const unsigned index = first + thread % 32;
    const auto [col, row] = place_of(index);
    auto pairs = bits_as<RunPairs>(held[0]);
#pragma unroll
    for (int i = 1; i < kRunsAtOnce; ++i) held[i - 1] = held[i];
    if (++done % kRunsAtOnce == 0) load(index + threads);
    if (index < runs && (a.kind == Kind::float16 || input.rotated_index(col) >= 0)) {
      const auto bits = bits_as<RunBits<Float16>>(pairs);
      const RunValues wide = a.kind == Kind::float16 ? widen_run<Float16>(bits) : widen_run<BFloat16>(bits);
      pairs = round_to_odd(input.rotate(wide, row, col));
    }
    const float half = amax_of(pairs);
    if (!round_to_mxfp8(pairs, larger_magnitude(half, __shfl_xor_sync(~0U, half, 1)), rule)) unfit |= 1U << row;
    // The two lanes of a block trade pieces, so that each store fills whole sectors.
    const bool odd = thread % 2 != 0;
    const auto [front, back] = bits_as<std::array<uint4, 2>>(pairs);
    const uint4 traded =
        each_pair(odd ? front : back, [](std::uint32_t word) { return __shfl_xor_sync(~0U, word, 1); });
    if (index < runs) {
      uint4* const to = reinterpret_cast<uint4*>(values) + 2 * index - thread % 2;
      store_word(to, odd ? traded : front);
      store_word(to + 2, odd ? back : traded);
    }
  }
  unfit = __reduce_or_sync(~0U, unfit);
  if (params.cluster == 1) {
    __syncthreads();
    return unfit;
  }
  if (thread % 32 == 0) unfit_of_warp[thread / 32] = unfit;
  ptx::cluster_arrive();
  ptx::cluster_wait();
  return __ldcg(unfit_of_warp + threadIdx.x % (threads / 32));
}

}  // namespace blockscale::cuda::sm80
