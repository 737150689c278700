// From the warps' sums to the output.
#pragma once

#include "cuda/common/endings.cuh"
#include "cuda/common/repair.cuh"
#include "cuda/sm80/work.cuh"

namespace blockscale::cuda::sm80 {

/// The sums of a tile's warps, in the shared memory that their tokens have left: [warp][token][weight row]. The four
/// weight rows that a thread has are adjacent there.
struct Parts {
  float* first;
  int tokens;
  int count = 1;
  float factor = 1.0F;  ///< What their total is short by.

  template <int Tokens>
  __device__ static Parts of(const Work& work, float* shared, int warp, Share share) {
    const Product& product = work.group.product;
    return {shared + (warp - share.index) * Tokens * kPartStride, Tokens, share.count,
            shortfall(product.a.kind) * shortfall(product.b.kind)};
  }

  [[nodiscard]] __device__ float* row(int part, int token) const {
    return first + (part * tokens + token) * kPartStride;
  }

  /// Calls visit(token, place, sums) for each token of which the thread has sums.
  template <int Octets, class Sums, class Visit>
  __device__ __forceinline__ void each_quad(int part, const Sums& sums, Visit visit) const {
    static_assert(kTileRows == 32);
    const auto lane = static_cast<int>(threadIdx.x % 32);
#pragma unroll
    for (int t = 0; t < 2 * Octets; ++t) {
      const int token = t / 2 * plan::kOctet + lane % 4 * 2 + t % 2;
      const auto& upper = sums[0][t / 2];
      const auto& lower = sums[1][t / 2];
      visit(token, row(part, token) + lane / 4 * 4, {upper[t % 2], upper[2 + t % 2], lower[t % 2], lower[2 + t % 2]});
    }
  }

  template <int Octets, class Sums>
  __device__ __forceinline__ void write(int part, const Sums& sums) const {
    each_quad<Octets>(part, sums, [](int, float* to, float4 quad) { *reinterpret_cast<float4*>(to) = quad; });
  }

  /// Lane l has that of weight row l.
  [[nodiscard]] __device__ float& own(int part, int token) const {
    return row(part, token)[threadIdx.x % 8 * 4 + threadIdx.x % 32 / 8];
  }

  [[nodiscard]] __device__ __forceinline__ float total(int token) const {
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i) sum += own(i, token);
    return sum * factor;
  }
};

__device__ __forceinline__ Epilogue epilogue_of(const Params& params, const Work& work) {
  return part_of(work.group.product.epilogue, params.experts.epilogue, work.expert);
}

/// Asks L2 for what the epilogue needs of a tile's weight rows.
__device__ __forceinline__ void prefetch_terms(const Params& params, const Work& work, const WarpTile& tile) {
  const auto lane = static_cast<int>(threadIdx.x % 32);
  const auto prefetch = [&](const Values& values) {
    const int row = work.group.product.epilogue.gate.row_of_b(tile.weights.first + lane);
    if (values.data == nullptr) return;
    ptx::prefetch(static_cast<const std::byte*>(values.data) + row * values.stride * element_bytes(values.dtype));
  };
  if (tile.share.index == 0 && lane < tile.weights.count) {
    prefetch(epilogue_of(params, work).b_scale);
    prefetch(epilogue_of(params, work).bias);
  }
  __syncwarp();
}

/// The epilogue's inputs: those of a lane's weight row, and of every 32nd token from the lane's.
template <int Tokens>
struct LaneTerms {
  ColumnTerms column;
  std::array<RowTerms, ceil_div(Tokens, 32)> rows;

  __device__ __forceinline__ LaneTerms(const Params& params, const Work& work, const WarpTile& tile) {
    const Epilogue epilogue = epilogue_of(params, work);
    const auto lane = static_cast<int>(threadIdx.x % 32);
    column = epilogue.column(min(tile.weights.first + lane, work.group.product.b.rows - 1));
#pragma unroll
    for (int i = 0; i < ceil_div(Tokens, 32); ++i)
      rows[i] = epilogue.row(work.tokens.first + min(32 * i + lane, work.tokens.count - 1));
  }

  /// A whole warp calls it.
  [[nodiscard]] __device__ RowTerms row(int token) const {
    const RowTerms own = token < 32 ? rows.front() : rows.back();
    return {__shfl_sync(~0U, own.factor, token), __shfl_sync(~0U, own.scale, token)};
  }
};

/// A warp's part in storing a tile.
template <int Tokens>
class TileStore {
 public:
  const WarpTile tile;

  __device__ TileStore(const Params& params, const Work& work, const WarpTile& own)
      : tile(own), params_(params), work_(work), terms_(params, work, own) {}

  /// If it `repairs`, sums are first computed again where BF16 could not hold a weight, or a token that
  /// is_unfit(token). Then value_of(a, row, column) gives the tokens' values.
  template <class IsUnfit, class ValueOf>
  __device__ __forceinline__ void finish(Parts parts, bool repairs, IsUnfit is_unfit, ValueOf value_of) {
    if (repairs) [[unlikely]] {
      repair(parts, is_unfit, value_of);
      parts = {parts.first, parts.tokens};
      terms_ = {params_, work_, tile};  // or they would be spilled, on the common way too
    }
    if (work_.group.product.epilogue.ending == Ending::plain) [[likely]] {
      plain(epilogue_of(params_, work_), parts);
    } else if (tile.weights.count > 0) {
      runs(whole_product(params_, work_).epilogue, parts);
    }
  }

 private:
  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }

  /// Replaces the first part by the totals.
  template <class IsUnfit, class ValueOf>
  __device__ __forceinline__ void repair(const Parts& parts, IsUnfit is_unfit, ValueOf value_of) const {
    const Product product = whole_product(params_, work_);
    const std::uint32_t unfit_weights = unfit_rows(product, tile.weights);
#pragma unroll 1
    for (int t = tile.share.index; t < work_.tokens.count; t += tile.share.count) {
      const int row = params_.experts.source_of(work_.tokens.first + t);
      parts.own(0, t) = sum_again(product, tile.weights, is_unfit(t) ? ~0U : unfit_weights, parts.total(t),
                                  [&](int k) { return value_of(product.a, row, k); });
    }
  }

  __device__ __forceinline__ void plain(const Epilogue& epilogue, const Parts& parts) const {
    const Rows tokens = work_.tokens;
    with_dtype(epilogue.dtype, [&]<class Out>(Out) {
      auto* to = static_cast<Out::Bits*>(epilogue.out) + (tokens.first + tile.share.index) * epilogue.stride +
                 tile.weights.first + lane();
      const std::int64_t step = tile.share.count * epilogue.stride;
#pragma unroll 1
      for (int t = tile.share.index; t < tokens.count; t += tile.share.count, to += step) {
        const auto result = epilogue.finish<Out>(parts.total(t), terms_.column, terms_.row(t));
        if (lane() < tile.weights.count) *to = result;
      }
    });
  }

  /// For the other endings. The finished results replace the sums, and then each lane takes a run of them.
  __device__ __forceinline__ void runs(const Epilogue& epilogue, const Parts& parts) const {
    const Rows tokens = work_.tokens;
    const Share share = tile.share;
#pragma unroll 1
    for (int t = share.index; t < tokens.count; t += share.count) {
      const std::uint16_t result = finish_16(epilogue, parts.total(t), terms_.column, terms_.row(t));
      __syncwarp();
      reinterpret_cast<std::uint16_t*>(parts.row(0, t))[lane()] = result;
    }
    __syncwarp();
    store_runs<1>(epilogue, [&](auto store) BLOCKSCALE_INLINE_LAMBDA {
#pragma unroll 1
      for (int first = share.index; first < tokens.count; first += 16 * share.count) {
        const int t = first + lane() / 2 * share.count;
        const int n = lane() % 2 * kRunLength;
        const ptx::Shared from = ptx::shared_address(parts.row(0, t < tokens.count ? t : first)) + 2 * n;
        store(load_run_pairs(from), tokens.first + t, tile.weights.first + n,
              t < tokens.count && n < tile.weights.count);
      }
    });
  }

  const Params& params_;
  const Work& work_;
  LaneTerms<Tokens> terms_;
};

}  // namespace blockscale::cuda::sm80
