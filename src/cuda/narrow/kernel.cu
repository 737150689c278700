// A tile is 32 weight rows. The warps that share it take the stages of K in turn, and add up their sums in shared
// memory. A block has one or more tiles, each with its own warps.
//
// A block takes half a multiprocessor, so the next call's blocks start beside it, and fetch their first weights into L2
// while they wait for this call to end.
#include "cuda/common/repair.cuh"
#include "cuda/narrow/stream.cuh"

namespace blockscale::cuda::narrow {
namespace {

__device__ void prefetch(const Values& values, int index) {
  if (values.data == nullptr) return;
  ptx::prefetch(static_cast<const std::byte*>(values.data) + index * values.stride * element_bytes(values.dtype));
}

/// A warp's place among those of its tile.
struct Share {
  int index;
  int count;
};

/// The warps of a tile take the tokens in turn, and lane l stores weight row l.
template <int Octets, class Sums>
__device__ __forceinline__ void reduce_and_store(const Product& product, Rows weights, Share share, const Sums& sums,
                                                 void* shared) {
  static_assert(kTileRows == 32);
  // The padding spreads a warp's stores over all banks.
  using Part = std::array<std::array<float, kTileRows + 4>, std::size_t{kOctet} * Octets>;
  Part* const parts = static_cast<Part*>(shared) + threadIdx.x / 32 - share.index;
  const int lane = static_cast<int>(threadIdx.x % 32);
  const Epilogue& epilogue = product.epilogue;
  const ColumnTerms column = epilogue.column(min(weights.first + lane, product.b.rows - 1));
  __syncthreads();  // until all warps are done with their tokens
#pragma unroll
  for (int i = 0; i < kTileRows / 8; ++i) {
#pragma unroll
    for (int t = 0; t < 2 * Octets; ++t) {
      parts[share.index][t / 2 * kOctet + lane % 4 * 2 + t % 2][lane / 4 + 8 * i] =
          sums[i / 2][t / 2][i % 2 * 2 + t % 2];
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int m = share.index; m < product.a.rows && lane < weights.count; m += share.count) {
    const RowTerms row = epilogue.row(m);
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < share.count; ++i) sum += parts[i][m][lane];
    epilogue.store(m, weights.first + lane, sum * (shortfall(product.a.kind) * shortfall(product.b.kind)), column, row);
  }
}

template <Scheme S, bool Splits, int Octets>
__global__ __launch_bounds__(32 * kWarps,
                             plan::narrow::kResidentBlocks) void narrow_gemm(const __grid_constant__ Params params) {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): dynamic shared memory has no other spelling
  extern __shared__ __align__(256) std::uint8_t shared_memory[];
  unsigned index = 0;
#pragma unroll
  for (const std::uint32_t end : params.block_ends) index += blockIdx.x >= end ? 1 : 0;
  const GroupParams& group = params.groups[index];
  const Product& product = group.product;
  const int warp = __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);  // tells the compiler that it is uniform
  const int lane = static_cast<int>(threadIdx.x % 32);
  const Share share{warp & ((1 << params.share_shift) - 1), 1 << params.share_shift};
  const auto tile = static_cast<int>(((blockIdx.x - group.first_block) * kWarps + warp) >> params.share_shift);
  const Rows weights{tile * kTileRows, min(kTileRows, product.b.rows - tile * kTileRows)};

  Stream<S, Splits, Octets> stream(group, weights.first, warp, ptx::shared_address(shared_memory));
  if (DecoderOf<S>::kBits < 8) stream.prefetch(share.index);  // with more, it takes what the running call needs
  if (share.index == 0 && lane < weights.count) {
    prefetch(product.epilogue.b_scale, weights.first + lane);
    prefetch(product.epilogue.bias, weights.first + lane);
  }
  __syncwarp();

  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();  // any sooner, and blocks of later calls would crowd some multiprocessors
  const std::uint32_t flagged = group.token_flags != nullptr && lane < product.a.rows ? group.token_flags[lane] : 0;
  if (weights.count > 0) stream.run(share.index, share.count);
  reduce_and_store<Octets>(product, weights, share, stream.sums, shared_memory);

  if constexpr (plan::may_need_repair(S)) {
    if (__syncthreads_or(stream.is_strained() || flagged != 0) == 0) return;
    repair(product, {0, product.a.rows}, weights, group.token_flags,
           [&](int m) { return m % share.count == share.index; });
  }
}

template <Scheme S, bool Splits>
const void* kernel_for(int octets) {
  if constexpr (Splits && (!DecoderOf<S>::kHasLimits)) {
    return nullptr;
  } else {
    // One loop serves E4M3 weights with any kind of scale.
    constexpr Scheme kScheme = !plan::decodes_fp8_blocks(S) ? std::min(S, Scheme::fp8_plain)
                               : plan::uses_fp16(S)         ? Scheme::e4m3_f16
                                                            : Scheme::e4m3_bf16;
    return reinterpret_cast<const void*>(octets == 1 ? narrow_gemm<kScheme, Splits, 1>
                                                     : narrow_gemm<kScheme, Splits, 2>);
  }
}

}  // namespace

const void* kernel_of(Scheme scheme, bool splits, int octets) {
  return plan::with_scheme(
      scheme, [&]<Scheme S> { return splits ? kernel_for<S, true>(octets) : kernel_for<S, false>(octets); });
}

}  // namespace blockscale::cuda::narrow
