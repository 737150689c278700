// The tiles of experts. Each block works out the same table of their pieces, widest first, and needs no other block.
// With an expansion, it does so while that runs.
#pragma once

#include "cuda/sm90/shared.cuh"

namespace blockscale::cuda::sm90 {

/// Where a tile is. It has no rows if it is past the last.
struct ExpertTile {
  int expert;
  Rows a_rows;
  int skipped;  ///< The first of those, which are a neighbour's.
  Rows b_rows;
};

template <Scheme S>
class ExpertSchedule {
 public:
  __device__ explicit ExpertSchedule(const Params& params) : params_(params) {}

  /// All of the block's threads call it, and must then wait for one another.
  __device__ __forceinline__ void make(int warp) const {
    static_assert(kTileSizes.size() == kThreads / 32 && kMaxExperts <= kThreads);
    static_assert(kMaxExperts * sizeof(Pieces) <= kTermBytes && kMaxExperts * sizeof(Entry) == kExpertTableBytes);
    if (kExchanged) ptx::wait_for_previous_kernel();
    const auto own = static_cast<int>(threadIdx.x);
    const Rows rows = rows_of(own);
    cost(warp);
    __syncthreads();
    auto* const all = shared_at<Pieces>(kTermPlace);
    const Pieces pieces = pieces_of(rows, params_.cuts.cuts[choice().cut], S, kWidthStep);
    if (own < kMaxExperts) all[own] = pieces;
    __syncthreads();
    if (own >= params_.expert_count) return;
    unsigned before = 0;
#pragma unroll 1
    for (int first = 0; first < params_.expert_count; first += 8) {
#pragma unroll
      for (int e = first; e < first + 8; ++e) {
        if (all[e].rows + (e < own ? 1 : 0) > pieces.rows) before += all[e].count;
      }
    }
    shared_at<Entry>(kExpertTablePlace)[own] = {before, pieces.rows, rows.first, rows.first + rows.count};
  }

  [[nodiscard]] __device__ __forceinline__ const SharedLayout& layout() const {
    return params_.cuts.layouts[choice().layout];
  }

  /// A whole warp calls it. Its results come from reductions, so that the compiler knows them to be uniform.
  [[nodiscard]] __device__ __forceinline__ ExpertTile find(unsigned tile) const {
    const Cut& cut = params_.cuts.cuts[choice().cut];
    const unsigned piece = cut.by_b_parts.divide(tile);
    int expert = 0;
    int start = 0;
    int first = 0;
    int end = 0;
#pragma unroll 1
    for (int done = 0; done < params_.expert_count; done += 32) {
      const int e = min(done + static_cast<int>(threadIdx.x % 32), params_.expert_count - 1);
      const Entry entry = shared_at<Entry>(kExpertTablePlace)[e];
      const std::uint64_t row =
          first_copied_row(S, entry.first) + std::uint64_t{piece - entry.first_piece} * entry.rows;
      const bool found = entry.rows != 0 && row < static_cast<unsigned>(entry.end);
      expert = found ? e : expert;
      start = found ? static_cast<int>(row) : start;
      first = found ? entry.first : first;
      end = found ? min(static_cast<int>(row + entry.rows), entry.end) : end;
    }
    const auto only = [](int value) { return __reduce_max_sync(~0U, value); };
    start = only(start);
    const auto column = static_cast<int>((tile - piece * cut.b_parts) * cut.b_rows);
    return {params_.first_expert + only(expert),
            {start, only(end) - start},
            max(only(first) - start, 0),
            {column, min(cut.b_rows, (kExchanged ? product().a : product().b).rows - column)}};
  }

 private:
  static constexpr bool kExchanged = plan::uses_fp8_cores(S);
  static constexpr int kWidthStep = traits_of(S).width_step;
  static constexpr unsigned kLayouts = kMaxTokens / kOctet;

  struct alignas(16) Entry {
    unsigned first_piece;
    unsigned rows;  ///< Of a piece, or 0 if there is none.
    int first;
    int end;
  };

  struct Choice {
    unsigned cut;
    unsigned layout;
  };

  [[nodiscard]] __device__ const Product& product() const { return params_.groups[0].product; }

  [[nodiscard]] __device__ __forceinline__ Rows rows_of(int index) const {
    if (index >= params_.expert_count) return {};
    return params_.experts.rows_of(params_.first_expert + index, (kExchanged ? product().b : product().a).rows);
  }

  /// Each warp costs one cut. The choice that it stands for travels in the cost's last bits.
  __device__ __forceinline__ void cost(int index) const {
    constexpr SchemeTraits kTraits = traits_of(S);
    const Cut& cut = params_.cuts.cuts[index];
    const auto cycles = [&](unsigned tokens) {
      return static_cast<float>(params_.groups[0].tiling.stages) * static_cast<float>(stage_cycles(kTraits, tokens)) +
             static_cast<float>(ending_cycles(tokens, 1));
    };
    unsigned count = 0;
    unsigned narrowest = kMaxTokens;
    unsigned widest = kOctet;
    float total = 0;
#pragma unroll 1
    for (int e = static_cast<int>(threadIdx.x % 32); e < params_.expert_count; e += 32) {
      const Pieces pieces = pieces_of(rows_of(e), cut, S, kWidthStep);
      if (pieces.count == 0) continue;
      const unsigned tokens = kExchanged ? cut.b_rows : pieces.rows;
      count += pieces.count;
      total += static_cast<float>(pieces.count) * cycles(tokens);
      narrowest = min(narrowest, tokens);
      widest = max(widest, tokens);
    }
    for (int distance = 16; distance > 0; distance /= 2) total += __shfl_xor_sync(~0U, total, distance);
    widest = __reduce_max_sync(~0U, widest);
    const auto parts = static_cast<float>(cut.b_parts);
    const Tally tally{static_cast<float>(__reduce_add_sync(~0U, count)) * parts, total * parts,
                      cycles(__reduce_min_sync(~0U, narrowest)), cycles(widest)};
    // The model leaves out the memory traffic that smaller tiles add, so they must win clearly.
    const float busiest = tally.busiest(static_cast<float>(gridDim.x)) * static_cast<float>(128 + index);
    shared_at<unsigned>(kCutCostPlace)[index] =
        (bits_as<unsigned>(busiest) / (16 * kLayouts) * 16 + index) * kLayouts + widest / kOctet - 1;
  }

  [[nodiscard]] __device__ __forceinline__ static Choice choice() {
    const unsigned index = min(threadIdx.x % 32, static_cast<unsigned>(kThreads / 32 - 1));
    const unsigned least = __reduce_min_sync(~0U, shared_at<unsigned>(kCutCostPlace)[index]);
    return {least / kLayouts % 16, least % kLayouts};
  }

  const Params& params_;
};

}  // namespace blockscale::cuda::sm90
