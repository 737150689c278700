// From the warps' sums to the output.
#pragma once

#include "cuda/common/endings.cuh"
#include "cuda/common/repair.cuh"
#include "cuda/sm80/rounding.cuh"
#include "cuda/sm80/work.cuh"

namespace blockscale::cuda::sm80 {

/// A warp's place among those of its tile. They take the stages of K in turn, and then the tokens.
struct Share {
  int index;
  int count;
};

/// The sums of a tile's warps, in the shared memory that their tokens have left: [warp][token][weight row].
struct Parts {
  float* first;
  int tokens;
  int count;
  float factor;  ///< What their total is short by.

  [[nodiscard]] __device__ float* row(int part, int token) const {
    return first + (part * tokens + token) * kPartStride;
  }

  template <int Octets, class Sums>
  __device__ __forceinline__ void write(int part, const Sums& sums) const {
    const auto lane = static_cast<int>(threadIdx.x % 32);
#pragma unroll
    for (int i = 0; i < kTileRows / 8; ++i) {
#pragma unroll
      for (int t = 0; t < 2 * Octets; ++t) {
        row(part, t / 2 * plan::kOctet + lane % 4 * 2 + t % 2)[lane / 4 + 8 * i] =
            sums[i / 2][t / 2][i % 2 * 2 + t % 2];
      }
    }
  }

  /// Lane l gets that of weight row l.
  [[nodiscard]] __device__ __forceinline__ float total(int token) const {
    static_assert(kTileRows == 32);
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i) sum += row(i, token)[threadIdx.x % 32];
    return sum * factor;
  }
};

/// Replaces the first part by the totals, computed again where BF16 could not hold a value. All of a block's threads
/// call it. `unrounded` has a bit for each token that this thread knows the kernel could not quantize.
__device__ __forceinline__ void repair(const Params& params, const Work& work, Rows weights, Share share, Parts parts,
                                       std::uint32_t unrounded) {
  const bool quantizes = params.quantizes != Quantizes::nothing;
  std::uint32_t all_unrounded = 0;
  for (int t = 0; t < work.tokens.count && quantizes; ++t) {
    all_unrounded |= __syncthreads_or(static_cast<int>(unrounded >> t & 1)) != 0 ? 1U << t : 0;
  }
  const Product product = whole_product(params, work);
  const std::uint32_t unfit_weights = unfit_rows(product, weights);
#pragma unroll 1
  for (int t = share.index; t < work.tokens.count; t += share.count) {
    const int m = work.tokens.first + t;
    const bool unfit =
        quantizes ? (all_unrounded >> t & 1) != 0 : work.group.token_flags != nullptr && *flag_of(params, work, t) != 0;
    parts.row(0, t)[threadIdx.x % 32] =
        sum_again(product, weights, unfit ? ~0U : unfit_weights, parts.total(t), [&](int k) {
          if (ptx::kHasClusters && quantizes) return quantized_value(params.quantizing, product.a, m, k);
          return product.a.value(params.experts.source_of(m), k);
        });
  }
}

/// A warp's part in storing a tile that has weight rows.
struct TileStore {
  Rows tokens;
  Rows weights;
  Share share;
  ColumnTerms column;  ///< Of the lane's weight row.

  __device__ __forceinline__ void plain(const Epilogue& epilogue, const Parts& parts) const {
    const int lane = static_cast<int>(threadIdx.x % 32);
#pragma unroll 1
    for (int t = share.index; t < tokens.count && lane < weights.count; t += share.count) {
      const RowTerms row = epilogue.row(tokens.first + t);
      epilogue.store(tokens.first + t, weights.first + lane, parts.total(t), column, row);
    }
  }

  /// For the other endings. The finished results replace the sums, and then each lane takes a run of them.
  __device__ __forceinline__ void runs(const Epilogue& epilogue, const Parts& parts) const {
    const int lane = static_cast<int>(threadIdx.x % 32);
#pragma unroll 1
    for (int t = share.index; t < tokens.count; t += share.count) {
      const RowTerms row = epilogue.row(tokens.first + t);
      const std::uint16_t result = finish_16(epilogue, parts.total(t), column, row);
      __syncwarp();
      reinterpret_cast<std::uint16_t*>(parts.row(0, t))[lane] = result;
    }
    __syncwarp();
    store_runs<1>(epilogue, [&](auto store) BLOCKSCALE_INLINE_LAMBDA {
#pragma unroll 1
      for (int first = share.index; first < tokens.count; first += 16 * share.count) {
        const int t = first + lane / 2 * share.count;
        const int n = lane % 2 * kRunLength;
        const ptx::Shared from = ptx::shared_address(parts.row(0, t < tokens.count ? t : first)) + 2 * n;
        store(load_run_pairs(from), tokens.first + t, weights.first + n, t < tokens.count && n < weights.count);
      }
    });
  }
};

}  // namespace blockscale::cuda::sm80
