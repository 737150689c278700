// Quantizes tokens to MXFP8 at the start of the narrow kernel. The blocks of a cluster share that work, and write its
// result to the workspace, from which they then read as from an expansion. Clusters that have the same place there
// write the same bytes, so none waits for another.
#pragma once

#include "cuda/sm80/rounding.cuh"
#include "cuda/sm80/work.cuh"

namespace blockscale::cuda::sm80 {

/// All of a block's threads call it. Together they return a bit for each token that could not be rounded.
__device__ __forceinline__ std::uint32_t quantize_tokens(const Params& params, const Work& work) {
  const auto& [input, rule] = params.quantizing;
  const Matrix& a = work.group.product.a;
  const unsigned row_runs = a.cols / kRunLength;
  const unsigned runs = a.rows * row_runs;
  const unsigned threads = params.cluster * 32 * kNarrowWarps;
  const unsigned thread = ptx::block_in_cluster() * 32 * kNarrowWarps + threadIdx.x;
  auto* const values = const_cast<std::uint8_t*>(work.values);
  auto* const unfit_of_warp = reinterpret_cast<std::uint32_t*>(values + std::int64_t{runs} * sizeof(RunPairs));

  struct Run {
    int row;
    int col;
    RunPairs pairs;
  };
  const auto load = [&](unsigned index) {
    const unsigned row = params.by_row_runs.divide(index);
    Run run{static_cast<int>(row), static_cast<int>((index - row * row_runs) * kRunLength), {}};
    if (index < runs) run.pairs = load_item<RunPairs>(a.codes + row * a.code_stride + input.offset(run.col) * 2);
    return run;
  };
  std::uint32_t unfit = 0;
  Run next = load(thread);
#pragma unroll 1
  for (unsigned first = __shfl_sync(~0U, thread, 0); first < runs; first += threads) {
    const unsigned index = first + thread % 32;
    Run run = next;
    next = load(index + threads);
    if (index < runs && (a.kind == Kind::float16 || input.rotated_index(run.col) >= 0)) {
      const auto bits = bits_as<RunBits<Float16>>(run.pairs);
      const RunValues wide = a.kind == Kind::float16 ? widen_run<Float16>(bits) : widen_run<BFloat16>(bits);
      run.pairs = round_to_odd(input.rotate(wide, run.row, run.col));
    }
    if (!round_to_mxfp8(run.pairs, rule)) unfit |= 1U << run.row;
    const auto pieces = bits_as<std::array<uint4, 2>>(run.pairs);
#pragma unroll
    for (unsigned i = 0; i < 2 && index < runs; ++i)
      store_word(reinterpret_cast<uint4*>(values) + 2 * index + i, pieces[i]);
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
