// The narrow kernel on Hopper, for an octet of tokens that it decodes or quantizes itself, in the ways of
// plan::Conversion. A block waits only for those of its cluster.
#pragma once

#include "cuda/converting/exchange.cuh"
#include "cuda/converting/rounded.cuh"
#include "cuda/converting/stretch.cuh"
#include "cuda/sm80/stream.cuh"

namespace blockscale::cuda::sm80 {

template <Scheme S>
using OctetStream = Stream<S, TokenType::as_multiplied, 1>;

// Both ways wait for the previous kernel and sum the warp's share of a tile. Together a warp's lanes return a bit for
// each token that BF16 may not hold, among the stages that the warp has summed.

template <Scheme S>
__device__ __forceinline__ std::uint32_t sum_held(const Params& params, const Work& work, const WarpTile& tile,
                                                  ptx::Shared shared, OctetStream<S>& stream) {
  __shared__ std::array<std::uint32_t, kNarrowWarps> unfit_of_warp;
  std::uint32_t unfit = 0;
#pragma unroll 1
  for (int begin = 0;;) {
    Stretch<plan::uses_fp16(S)> stretch(params, work, begin, shared);
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    stretch.copy();
    const int first = begin + tile.share.index;
    if (DecoderOf<S>::kBits == 8 || begin != 0) stream.prefetch(first);
    unfit_of_warp[threadIdx.x / 32] = __reduce_or_sync(~0U, stretch.convert());
    __syncthreads();
    unfit |= __reduce_or_sync(~0U, unfit_of_warp[threadIdx.x % kNarrowWarps]);
    begin = stretch.end();
    if (tile.weights.count > 0)
      stream.run(first, begin, tile.share.count, HeldTokens(params, work, tile.share, shared));
    if (begin == plan::stage_count(work.group.product.b.cols)) return unfit;
    __syncthreads();
  }
}

template <Scheme S>
__device__ __forceinline__ std::uint32_t sum_rounded(const Params& params, const Work& work, const WarpTile& tile,
                                                     ptx::Shared shared, OctetStream<S>& stream) {
  bool unfit = false;
  const RoundedSlots tokens(work, own_warp(), shared, params.quantizing.rule, unfit);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (tile.weights.count > 0)
    stream.run(tile.share.index, plan::stage_count(work.group.product.b.cols), tile.share.count, tokens);
  return (unfit ? 1U : 0U) << threadIdx.x % 32 / 4 & ((1U << work.tokens.count) - 1);
}

template <Scheme S, plan::Conversion How>
__global__ __launch_bounds__(32 * kNarrowWarps,
                             kResidentBlocks) void converting_gemm(const __grid_constant__ Params params) {
  constexpr bool kHolds = How == plan::Conversion::held;
  constexpr std::uint32_t kStrained = 1U << kOctet;  // a doubt has a bit for each token, and this one for the weights
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): dynamic shared memory has no other spelling
  extern __shared__ __align__(256) float shared_memory[];
  __shared__ Exchange::Memory exchanged;
  const Work work = work_of_groups<kOctet>(params);
  const auto stored_tile = [&] { return WarpTile::of<kOctet>(work, work.band, own_warp()); };
  const auto exchange = [&] { return Exchange(kHolds ? params.cluster_shift : 0, work, exchanged); };
  exchange().start();
  const WarpTile tile = exchange().summed_tile();
  OctetStream<S> stream(params, work, tile.weights.first);
  if (DecoderOf<S>::kBits < 8) stream.prefetch(tile.share.index);
  prefetch_terms(params, work, stored_tile());

  std::uint32_t doubt = 0;
  if constexpr (kHolds) {
    doubt = sum_held(params, work, tile, ptx::shared_address(shared_memory), stream);
  } else {
    doubt = sum_rounded(params, work, tile, ptx::shared_address(shared_memory), stream);
  }

  TileStore<kOctet> store(params, work, stored_tile());
  doubt = exchange().deliver({shared_memory, kOctet}, stream.sums, doubt | (stream.is_strained() ? kStrained : 0));
  store.finish(
      Parts::of<kOctet>(work, shared_memory, own_warp(), store.tile.share), plan::may_need_repair(S) && doubt != 0,
      [&](int token) { return (doubt >> token & 1) != 0; },
      [&](const Matrix& a, int row, int col) {
        return params.quantizes ? quantized_value(params.quantizing, a, row, col) : a.value(row, col);
      });
}

template <Scheme S>
const void* converting_kernel(plan::Conversion conversion) {
  if (conversion == plan::Conversion::held)
    return reinterpret_cast<const void*>(converting_gemm<S, plan::Conversion::held>);
  if constexpr (!plan::uses_fp16(S))
    return reinterpret_cast<const void*>(converting_gemm<S, plan::Conversion::rounded>);
  return nullptr;
}

}  // namespace blockscale::cuda::sm80
