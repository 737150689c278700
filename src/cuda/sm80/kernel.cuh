// The product on mma.sync, in the two forms that plan/sm80_plan.hpp describes. A block waits for no other, unless a
// cluster quantizes the tokens.
//
// A block takes at most half a multiprocessor, so the next call's blocks start beside it, and fetch their first weights
// into L2 while they wait for this call to end.
#pragma once

#include "cuda/sm80/quantizing.cuh"
#include "cuda/sm80/store.cuh"
#include "cuda/sm80/stream.cuh"

namespace blockscale::cuda::sm80 {

__device__ __forceinline__ void prefetch(const Values& values, int index) {
  if (values.data == nullptr) return;
  ptx::prefetch(static_cast<const std::byte*>(values.data) + index * values.stride * element_bytes(values.dtype));
}

template <Scheme S, bool Splits, int Tokens>
__global__ __launch_bounds__(32 * most_warps(Tokens),
                             kResidentBlocks) void mma_gemm(const __grid_constant__ Params params) {
  constexpr bool kTiled = Tokens == kTiledTokens;
  constexpr bool kMayQuantize = ptx::kHasClusters && plan::may_need_repair(S) && !Splits && !kTiled;
  static_assert(shared_bytes(S, Tokens, most_warps(Tokens)) <= kMostSharedBytes);
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): dynamic shared memory has no other spelling
  extern __shared__ __align__(256) float shared_memory[];
  const bool routed = params.experts.sizes != nullptr;
  const Work work = routed ? work_of_experts<Tokens>(params) : work_of_groups<Tokens>(params);
  if (work.tokens.count == 0) return;
  const Product& product = work.group.product;
  const auto epilogue = [&] { return part_of(product.epilogue, params.experts.epilogue, work.expert); };
  const int warp = __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);  // tells the compiler that it is uniform
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int shift = kTiled ? 0 : params.share_shift;
  const Share share{warp & ((1 << shift) - 1), 1 << shift};
  const auto tile = static_cast<int>((work.band * (kTiled ? kTiledWarps : blockDim.x / 32) + warp) >> shift);
  const Rows weights{tile * kTileRows, min(kTileRows, product.b.rows - tile * kTileRows)};

  Stream<S, Splits, Tokens / kOctet> stream(params, work, weights.first, warp, ptx::shared_address(shared_memory));
  // With more bits, it takes what the running call needs.
  if (DecoderOf<S>::kBits < 8) stream.prefetch(share.index);
  if (share.index == 0 && lane < weights.count) {
    prefetch(epilogue().b_scale, product.epilogue.gate.row_of_b(weights.first + lane));
    prefetch(epilogue().bias, product.epilogue.gate.row_of_b(weights.first + lane));
  }
  __syncwarp();

  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();  // any sooner, and blocks of later calls would crowd some multiprocessors
  std::uint32_t unfit = 0;
  if constexpr (kMayQuantize) {
    if (params.quantizes == Quantizes::first) [[unlikely]] {
      unfit = quantize_tokens(params, work, [&] { stream.prefetch(share.index); });
    }
  }
  if (static_cast<int>(threadIdx.x) < work.tokens.count && work.group.token_flags != nullptr) {
    unfit = *flag_of(params, work, static_cast<int>(threadIdx.x));
  }
  const auto round = [&]([[maybe_unused]] const auto& slots) BLOCKSCALE_INLINE_LAMBDA {
    if constexpr (kMayQuantize) {
      if (params.quantizes == Quantizes::stages) [[unlikely]] {
        unfit |= round_stage(slots, work.tokens.count, params.quantizing.rule);
      }
    }
  };
  if (kTiled || weights.count > 0) stream.run(share.index, share.count, round);

  const TileStore store{work.tokens, weights, share, epilogue().column(min(weights.first + lane, product.b.rows - 1))};
  Parts parts{shared_memory + (warp - share.index) * Tokens * kPartStride, Tokens, share.count,
              shortfall(product.a.kind) * shortfall(product.b.kind)};
  // It also waits until all warps are done with their tokens.
  const bool strained = __syncthreads_or(stream.is_strained() || unfit != 0) != 0;
  parts.write<Tokens / kOctet>(share.index, stream.sums);
  __syncthreads();
  if (plan::may_need_repair(S) && strained) [[unlikely]] {
    repair(params, work, weights, share, parts, unfit);
    parts = {parts.first, Tokens, 1, 1.0F};
  }
  if (product.epilogue.ending == Ending::plain) [[likely]] {
    store.plain(epilogue(), parts);
  } else if (weights.count > 0) {
    store.runs(whole_product(params, work).epilogue, parts);
  }
}

template <Scheme S>
const void* kernel(bool splits, int tokens) {
  const auto of = [&]<bool Splits> {
    return reinterpret_cast<const void*>(tokens == kOctet       ? mma_gemm<S, Splits, kOctet>
                                         : tokens == 2 * kOctet ? mma_gemm<S, Splits, 2 * kOctet>
                                                                : mma_gemm<S, Splits, kTiledTokens>);
  };
  if (!splits) return of.template operator()<false>();
  if constexpr (DecoderOf<S>::kHasLimits) return of.template operator()<true>();
  return nullptr;
}

}  // namespace blockscale::cuda::sm80
