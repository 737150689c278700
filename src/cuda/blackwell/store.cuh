// From sums to the output.
#pragma once

#include "cuda/blackwell/tiles.cuh"
#include "cuda/common/endings.cuh"

namespace blockscale::cuda::blackwell {

/// A lane's weight row times a chunk of tokens.
using ChunkSums = std::array<float, kChunk>;

/// A warp's part in storing a tile: one quarter of its weight rows, a lane each.
class QuarterStore {
 public:
  __device__ __forceinline__ QuarterStore(const Params& params, const Tile& tile, int quarter, ptx::Shared staging)
      : params_(params),
        tile_(tile),
        first_(tile.weights.first + 32 * quarter),
        count_(tile.weights.count - 32 * quarter),
        staging_(staging),
        column_(epilogue().column(first_ + min(lane(), count_ - 1))) {}

  [[nodiscard]] __device__ bool has_rows() const { return count_ > 0; }

  /// `skipped` of the tile's tokens come before the chunk, which has at least one.
  __device__ __forceinline__ void store(int skipped, const ChunkSums& sums) const {
    const Epilogue own = epilogue();
    const int part_rows = tile_.part * params_.groups[tile_.group].product.a.rows;
    const Rows tokens{part_rows + tile_.tokens.first + skipped, min(tile_.tokens.count - skipped, kChunk)};
    const RowTerms terms = own.row(tokens.first + min(lane(), tokens.count - 1));
    const auto row = [&](int t) {
      return RowTerms{__shfl_sync(~0U, terms.factor, t), __shfl_sync(~0U, terms.scale, t)};
    };
    if (own.ending == Ending::plain) [[likely]] {
      with_dtype(own.dtype, [&]<class Out>(Out) BLOCKSCALE_INLINE_LAMBDA {
        auto* const out = static_cast<Out::Bits*>(own.out) + tokens.first * own.stride + first_ + lane();
#pragma unroll
        for (int t = 0; t < kChunk; ++t) {
          const auto result = own.finish<Out>(sums[t], column_, row(t));
          if (t < tokens.count && lane() < count_) out[t * own.stride] = result;
        }
      });
      return;
    }
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      ptx::store_shared<2>(staging_ + t * kRowBytes + 2 * lane(), finish_16(own, sums[t], column_, row(t)));
    }
    store_staged(tokens);
  }

 private:
  static constexpr int kRowBytes = 80;  ///< Of staged results, with padding that spreads their runs over all banks.
  static_assert(kChunk * kRowBytes <= Limits::kStagingBytes);

  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }

  /// Opaque, or all of it would be loaded early and held in registers.
  [[nodiscard]] __device__ __forceinline__ Epilogue epilogue() const {
    return part_of(params_.groups[ptx::opaque(tile_.group)].product.epilogue, params_.experts.epilogue, tile_.expert);
  }

  /// Each lane takes a run.
  __device__ __forceinline__ void store_staged(Rows tokens) const {
    const int t = lane() / 2;
    const int n = lane() % 2 * kRunLength;
    __syncwarp();
    const RunPairs pairs = load_run_pairs(staging_ + t * kRowBytes + 2 * n);
    __syncwarp();
    store_runs<1>(epilogue(), [&](auto store) BLOCKSCALE_INLINE_LAMBDA {
      store(pairs, tokens.first + t, first_ + n, t < tokens.count && n < count_);
    });
  }

  const Params& params_;
  const Tile& tile_;
  int first_;
  int count_;
  ptx::Shared staging_;
  ColumnTerms column_;
};

}  // namespace blockscale::cuda::blackwell
