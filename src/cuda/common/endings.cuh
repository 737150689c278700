// How a warp stores results, whatever their ending.
#pragma once

#include "cuda/common/ptx.cuh"
#include "format/experts.hpp"
#include "format/run_store.hpp"

namespace blockscale::cuda {

/// A finished result, for the endings that are not plain: those have 16 bits.
__device__ __forceinline__ std::uint16_t finish_16(const Epilogue& epilogue, float sum, const ColumnTerms& column,
                                                   const RowTerms& row) {
  return epilogue.dtype == DType::float16 ? epilogue.finish<Float16>(sum, column, row)
                                          : epilogue.finish<BFloat16>(sum, column, row);
}

__device__ __forceinline__ RunPairs load_run_pairs(ptx::Shared from) {
  return bits_as<RunPairs>(std::array{ptx::load_shared_16(from), ptx::load_shared_16(from + 16)});
}

/// Calls loop(store), in which every lane calls store(pairs, m, n, present) for runs of finished results.
/// Lanes that are `Distance` apart have the halves of a block.
template <int Distance, class Loop>
__device__ __forceinline__ void store_runs(const Epilogue& epilogue, Loop loop) {
  const auto with_type = [&]<class Out>(Out) BLOCKSCALE_INLINE_LAMBDA {
    with_run_store<Out>(epilogue, [&](auto store) BLOCKSCALE_INLINE_LAMBDA {
      loop([&](const RunPairs& pairs, unsigned m, unsigned n, bool present) BLOCKSCALE_INLINE_LAMBDA {
        store({bits_as<RunBits<Out>>(pairs), m, n, present},
              [](float amax) { return larger_magnitude(amax, __shfl_xor_sync(~0U, amax, Distance)); });
      });
    });
  };
  epilogue.dtype == DType::float16 ? with_type(Float16{}) : with_type(BFloat16{});
}

/// Lane l has the sum of column first + l of row m, where `first` is a multiple of 32. Every lane calls it.
/// Unless the ending is plain, the lanes that are `present` make up whole runs.
__device__ __forceinline__ void store_columns(const Epilogue& epilogue, int m, int first, bool present, float sum,
                                              const ColumnTerms& column, const RowTerms& row) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  if (epilogue.ending == Ending::plain) {
    if (present) epilogue.store(m, first + lane, sum, column, row);
    return;
  }
  const std::uint32_t own = finish_16(epilogue, sum, column, row);
  const std::uint32_t pair = own | __shfl_down_sync(~0U, own, 1) << 16;
  RunPairs pairs;
#pragma unroll
  for (int i = 0; i < kRunLength / 2; ++i) pairs[i] = __shfl_sync(~0U, pair, 2 * i, kRunLength);
  store_runs<kRunLength>(epilogue, [&](auto store) BLOCKSCALE_INLINE_LAMBDA {
    store(pairs, m, first + lane, present && lane % kRunLength == 0);
  });
}

}  // namespace blockscale::cuda
