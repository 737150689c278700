// A tile is 32 weight rows. The warps that share it take the stages of K in turn, and add up their sums in shared
// memory. A block has one or more tiles, each with its own warps.
//
// A block takes half a multiprocessor, so the next call's blocks start beside it, and fetch their first weights into L2
// while they wait for this call to end.
#pragma once

#include "cuda/common/endings.cuh"
#include "cuda/common/repair.cuh"
#include "cuda/narrow/quantizing.cuh"
#include "cuda/narrow/stream.cuh"

namespace blockscale::cuda::narrow {

__device__ __forceinline__ void prefetch(const Values& values, int index) {
  if (values.data == nullptr) return;
  ptx::prefetch(static_cast<const std::byte*>(values.data) + index * values.stride * element_bytes(values.dtype));
}

/// A warp's place among those of its tile.
struct Share {
  int index;
  int count;
};

/// The sums of a tile's warps, in the shared memory that their tokens have left.
template <int Octets>
class Parts {
 public:
  __device__ Parts(void* shared, Share share)
      : parts_(static_cast<Part*>(shared) + threadIdx.x / 32 - share.index), share_(share) {}

  template <class Sums>
  __device__ __forceinline__ void write(const Sums& sums) const {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kTileRows / 8; ++i) {
#pragma unroll
      for (int t = 0; t < 2 * Octets; ++t) {
        parts_[share_.index][t / 2 * kOctet + lane % 4 * 2 + t % 2][lane / 4 + 8 * i] =
            sums[i / 2][t / 2][i % 2 * 2 + t % 2];
      }
    }
  }

  /// Lane l gets that of weight row l.
  [[nodiscard]] __device__ __forceinline__ float total(int token) const {
    static_assert(kTileRows == 32);
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < share_.count; ++i) sum += parts_[i][token][threadIdx.x % 32];
    return sum;
  }

 private:
  /// The padding spreads a warp's stores over all banks.
  using Part = std::array<std::array<float, kTileRows + 4>, std::size_t{kOctet} * Octets>;

  Part* parts_;
  Share share_;
};

/// The union of every thread's bits for the tokens.
__device__ __forceinline__ std::uint32_t block_union(std::uint32_t bits, int tokens) {
  std::uint32_t all = 0;
#pragma unroll 1
  for (int t = 0; t < tokens; ++t) all |= __syncthreads_or(static_cast<int>(bits >> t & 1)) != 0 ? 1U << t : 0;
  return all;
}

/// A warp's part in storing a tile, whose warps take the tokens in turn.
template <int Octets>
struct TileStore {
  const Params& params;
  const Work& work;
  Rows weights;
  Share share;
  Parts<Octets> parts;
  ColumnTerms column;

  /// Calls store(epilogue, token, row terms, sum) for each of the warp's tokens.
  template <class Store>
  __device__ __forceinline__ void each_token(Store store) const {
    const Product& product = work.group.product;
    const Epilogue epilogue = part_of(product.epilogue, params.experts.epilogue, work.expert);
#pragma unroll 1
    for (int t = share.index; t < work.tokens.count && weights.count > 0; t += share.count) {
      const RowTerms row = epilogue.row(work.tokens.first + t);
      store(epilogue, t, row, parts.total(t) * (shortfall(product.a.kind) * shortfall(product.b.kind)));
    }
  }

  /// The common case is on its own, since fetching the code of the others takes longer than running this.
  __device__ __forceinline__ void plain() const {
    const int lane = static_cast<int>(threadIdx.x % 32);
    each_token([&](const Epilogue& epilogue, int t, const RowTerms& row, float sum) {
      if (lane < weights.count) epilogue.store(work.tokens.first + t, weights.first + lane, sum, column, row);
    });
  }

  /// If it `repairs`, `unfit` has a bit for each token that this thread knows to need that.
  __device__ __forceinline__ void general(bool repairs, std::uint32_t unfit) const {
    const Product product = part_of(work.group.product, params.experts, work.expert);
    const std::uint32_t unfit_tokens = repairs ? block_union(unfit, work.tokens.count) : 0;
    const std::uint32_t unfit_weights = repairs ? unfit_rows(product, weights) : 0;
    each_token([&](const Epilogue& epilogue, int t, const RowTerms& row, float sum) {
      const int m = work.tokens.first + t;
      if (repairs) {
        sum = sum_again(product, weights, (unfit_tokens >> t & 1) != 0 ? ~0U : unfit_weights, sum, [&](int k) {
          return params.quantizes ? quantized_value(params.quantizing, product.a, m, k)
                                  : product.a.value(params.experts.source_of(m), k);
        });
      }
      store_columns(epilogue, m, weights.first, static_cast<int>(threadIdx.x % 32) < weights.count, sum, column, row);
    });
  }
};

template <Scheme S, bool Splits, int Octets>
__global__ __launch_bounds__(32 * kWarps,
                             plan::narrow::kResidentBlocks) void narrow_gemm(const __grid_constant__ Params params) {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): dynamic shared memory has no other spelling
  extern __shared__ __align__(256) std::uint8_t shared_memory[];
  const bool routed = params.experts.sizes != nullptr;
  const Work work = routed ? work_of_experts<Octets * kOctet>(params) : work_of_groups(params);
  if (work.tokens.count == 0) return;
  const Product& product = work.group.product;
  const auto epilogue = [&] { return part_of(product.epilogue, params.experts.epilogue, work.expert); };
  const int warp = __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);  // tells the compiler that it is uniform
  const int lane = static_cast<int>(threadIdx.x % 32);
  const Share share{warp & ((1 << params.share_shift) - 1), 1 << params.share_shift};
  const auto tile = static_cast<int>((work.block * kWarps + warp) >> params.share_shift);
  const Rows weights{tile * kTileRows, min(kTileRows, product.b.rows - tile * kTileRows)};

  Stream<S, Splits, Octets> stream(params, work, weights.first, warp, ptx::shared_address(shared_memory));
  // With more bits, it takes what the running call needs.
  if (DecoderOf<S>::kBits < 8 && !routed) stream.prefetch(share.index);
  if (share.index == 0 && lane < weights.count) {
    prefetch(epilogue().b_scale, product.epilogue.gate.row_of_b(weights.first + lane));
    prefetch(epilogue().bias, product.epilogue.gate.row_of_b(weights.first + lane));
  }
  __syncwarp();

  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();  // any sooner, and blocks of later calls would crowd some multiprocessors
  std::uint32_t unfit = 0;
  if (plan::may_need_repair(S) && !Splits && params.quantizes) [[unlikely]] {
    stream.prefetch(share.index + (DecoderOf<S>::kBits < 8 ? share.count : 0));
    unfit = quantize_tokens(params, work);
  } else if (work.group.token_flags != nullptr && lane < work.tokens.count) {
    unfit = work.group.token_flags[work.expert * params.expanded_rows_apart + work.tokens.first + lane];
  }
  if (weights.count > 0) stream.run(share.index, share.count);

  const TileStore<Octets> store{params,
                                work,
                                weights,
                                share,
                                {shared_memory, share},
                                epilogue().column(min(weights.first + lane, product.b.rows - 1))};
  // It also waits until all warps are done with their tokens.
  const bool repairs = __syncthreads_or(stream.is_strained() || unfit != 0) != 0 && plan::may_need_repair(S);
  store.parts.write(stream.sums);
  __syncthreads();
  if (!repairs && product.epilogue.ending == Ending::plain) [[likely]] {
    store.plain();
  } else {
    store.general(repairs, params.quantizes ? unfit : unfit << lane);
  }
}

template <Scheme S>
const void* kernel(bool splits, int octets) {
  const auto of = [&]<bool Splits> {
    return reinterpret_cast<const void*>(octets == 1 ? narrow_gemm<S, Splits, 1> : narrow_gemm<S, Splits, 2>);
  };
  if (!splits) return of.template operator()<false>();
  if constexpr (DecoderOf<S>::kHasLimits) return of.template operator()<true>();
  return nullptr;
}

}  // namespace blockscale::cuda::narrow
