// The product on mma.sync, in the two forms that plan/sm80_plan.hpp describes. A block waits for no other.
//
// A block takes at most half a multiprocessor, so the next call's blocks start beside it, and fetch their first weights
// into L2 while they wait for this call to end.
#pragma once

#include "cuda/sm80/store.cuh"
#include "cuda/sm80/stream.cuh"

namespace blockscale::cuda::sm80 {

template <Scheme S, TokenType Type, int Tokens>
__global__ __launch_bounds__(32 * most_warps(Tokens),
                             kResidentBlocks) void mma_gemm(const __grid_constant__ Params params) {
  constexpr int kOctets = Tokens / kOctet;
  constexpr int kTokenBits = Type == TokenType::fp8 ? 8 : 16;
  static_assert(shared_bytes(kTokenBits, Tokens, most_warps(Tokens)) <= kMostSharedBytes);
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): dynamic shared memory has no other spelling
  extern __shared__ __align__(256) float shared_memory[];
  const bool routed = params.experts.sizes != nullptr;
  const Work work = routed ? work_of_experts<Tokens>(params) : work_of_groups<Tokens>(params);
  if (work.tokens.count == 0) return;
  const int warp = own_warp();
  const auto tile = WarpTile::of<Tokens>(work, work.band, warp);
  const TokenSlots<kTokenBits, kOctets> tokens(work, warp, ptx::shared_address(shared_memory));
  Stream<S, Type, kOctets> stream(params, work, tile.weights.first);
  stream.prefetch(tile.share.index);
  prefetch_terms(params, work, tile);

  if (!params.continues_pass) ptx::wait_for_previous_kernel();
  // The next experts have much to look up. Any sooner, and later calls' blocks would crowd some multiprocessors.
  if (routed) ptx::allow_next_kernel();
  const bool has_flags = work.group.token_flags != nullptr;
  std::uint32_t unfit = 0;
  if (static_cast<int>(threadIdx.x) < work.tokens.count && has_flags)
    unfit = *flag_of(params, work, static_cast<int>(threadIdx.x));
  const int stages = plan::stage_count(work.group.product.b.cols);
  if (Tokens == kTiledTokens || tile.weights.count > 0) stream.run(tile.share.index, stages, tile.share.count, tokens);
  ptx::allow_next_kernel();

  TileStore<Tokens> store(params, work, tile);
  const Parts parts = Parts::of<Tokens>(work, shared_memory, warp, tile.share);
  // It also waits until all warps are done with their tokens.
  const bool strained = __syncthreads_or(stream.is_strained() || unfit != 0) != 0;
  parts.write<kOctets>(tile.share.index, stream.sums);
  __syncthreads();
  store.finish(
      parts, plan::may_need_repair(S) && strained,
      [&](int token) { return has_flags && *flag_of(params, work, token) != 0; },
      [](const Matrix& a, int row, int col) { return a.value(row, col); });
  // Whoever waits for this launch must thereby have waited for the earlier ones.
  if (blockIdx.x == gridDim.x - 1) ptx::wait_for_previous_kernel();
}

template <Scheme S>
const void* kernel(const plan::Route& route, int tokens) {
  constexpr bool kPair = plan::is_fp8_pair(S);
  const auto of = [&]<TokenType Type, bool Tiles>() -> const void* {
    if (tokens == kOctet) return reinterpret_cast<const void*>(mma_gemm<S, Type, kOctet>);
    if (tokens == 2 * kOctet) return reinterpret_cast<const void*>(mma_gemm<S, Type, 2 * kOctet>);
    if constexpr (Tiles) return reinterpret_cast<const void*>(mma_gemm<S, Type, kTiledTokens>);
    return nullptr;
  };
  if (route.splits) {
    if constexpr (DecoderOf<S>::kHasLimits) return of.template operator()<TokenType::split, true>();
  } else if (has_fp8_slots(route)) {
    if constexpr (kPair || plan::can_widen(S)) return of.template operator()<TokenType::fp8, kPair>();
  } else {
    if constexpr (!kPair) return of.template operator()<TokenType::as_multiplied, true>();
  }
  return nullptr;
}

}  // namespace blockscale::cuda::sm80
