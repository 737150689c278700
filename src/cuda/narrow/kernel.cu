// A block has 32 weight rows. Its warps take the stages of K in turn, and add up their sums in shared memory.
//
// A block takes at most half a multiprocessor, so the next call's blocks start beside it, and fetch their weights into
// L2 while they wait for this call to end.
#include "cuda/common/repair.cuh"
#include "cuda/narrow/stream.cuh"

namespace blockscale::cuda::narrow {
namespace {

__device__ void prefetch(const Values& values, int index) {
  if (values.data == nullptr) return;
  ptx::prefetch(static_cast<const std::byte*>(values.data) + index * values.stride * element_bytes(values.dtype));
}

/// Warp w stores token w of each octet, and lane l weight row l.
template <int Octets, class Sums>
__device__ __forceinline__ void reduce_and_store(const Product& product, Rows weights, const Sums& sums) {
  static_assert(kWarps == kOctet && kTileRows == 32);
  // The padding spreads a warp's stores over all banks.
  __shared__ std::array<std::array<std::array<float, kTileRows + 4>, std::size_t{kOctet} * Octets>, kWarps> parts;
  const int warp = static_cast<int>(threadIdx.x / 32);
  const int lane = static_cast<int>(threadIdx.x % 32);
  const Epilogue& epilogue = product.epilogue;
#pragma unroll
  for (int i = 0; i < kTileRows / 8; ++i) {
#pragma unroll
    for (int t = 0; t < 2 * Octets; ++t) {
      parts[warp][t / 2 * kOctet + lane % 4 * 2 + t % 2][lane / 4 + 8 * i] = sums[i / 2][t / 2][i % 2 * 2 + t % 2];
    }
  }
  const ColumnTerms column = epilogue.column(weights.first + min(lane, weights.count - 1));
  __syncthreads();
#pragma unroll 1
  for (int m = warp; m < product.a.rows && lane < weights.count; m += kOctet) {
    const RowTerms row = epilogue.row(m);
    float sum = 0;
    for (const auto& part : parts) sum += part[m][lane];
    epilogue.store(m, weights.first + lane, sum * (shortfall(product.a.kind) * shortfall(product.b.kind)), column, row);
  }
}

template <Scheme S, bool Splits, int Octets>
__global__ __launch_bounds__(32 * kWarps, 2) void narrow_gemm(const __grid_constant__ Params params) {
  ptx::allow_next_kernel();
  unsigned index = 0;
#pragma unroll
  for (const std::uint32_t end : params.block_ends) index += blockIdx.x >= end ? 1 : 0;
  const GroupParams& group = params.groups[index];
  const Product& product = group.product;
  const auto first_row = static_cast<int>(blockIdx.x - group.first_block) * kTileRows;
  const Rows weights{first_row, min(kTileRows, product.b.rows - first_row)};
  const int warp = __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);  // tells the compiler that it is uniform
  const int lane = static_cast<int>(threadIdx.x % 32);

  Stream<S, Splits, Octets> stream(group, first_row);
#pragma unroll 1
  for (int i = 0; i < params.ahead; ++i) stream.prefetch(warp + i * kWarps, params.mode);
  if (warp == 0 && lane < weights.count) {
    prefetch(product.epilogue.b_scale, first_row + lane);
    prefetch(product.epilogue.bias, first_row + lane);
  }

  ptx::wait_for_previous_kernel();
  const std::uint32_t flagged = group.token_flags != nullptr && lane < product.a.rows ? group.token_flags[lane] : 0;
#pragma unroll 1
  for (int stage = warp; stage < plan::stage_count(product.b.cols); stage += kWarps) {
    stream.add(stage, [&] {
      if (params.mode != 2) stream.prefetch(stage + params.ahead * kWarps, params.mode);
    });
  }
  reduce_and_store<Octets>(product, weights, stream.sums);

  if constexpr (plan::may_need_repair(S)) {
    if (__syncthreads_or(stream.is_strained() || flagged != 0) == 0) return;
    constexpr int kEach = kTileRows / kWarps;
    repair(product, {0, product.a.rows}, {first_row + warp * kEach, min(kEach, weights.count - warp * kEach)},
           group.token_flags);
  }
}

template <Scheme S, bool Splits>
const void* kernel_for(int octets) {
  if constexpr (Splits && (!DecoderOf<S>::kHasLimits)) {
    return nullptr;
  } else {
    constexpr Scheme kScheme = std::min(S, Scheme::fp8_plain);  // one loop serves every kind of FP8 scale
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
