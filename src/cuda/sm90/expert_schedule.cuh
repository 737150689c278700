// The tiles of experts. Each block puts their pieces in the same order, widest first, and lists its own tiles, so it
// needs no other block. With an expansion, it does so while that runs.
#pragma once

#include "cuda/sm90/shared.cuh"
#include "cuda/sm90/sums.cuh"

namespace blockscale::cuda::sm90 {

template <Scheme S>
class ExpertSchedule {
 public:
  __device__ explicit ExpertSchedule(const Params& params) : params_(params) {}

  /// All multipliers call it. Then the whole block must wait for them.
  __device__ __forceinline__ void make() const {
    static_assert(kCutSizes.size() == kMultiplierWarps && kMaxExperts == kMultipliers);
    static_assert(kMaxExperts * sizeof(Pieces) <= kTermBytes && kMaxRounds == kMultipliers);
    static_assert(kMaxRounds * sizeof(Entry) == kExpertTableBytes);
    static_assert(kChoicePlace + sizeof(Choice) + kCutSizes.size() * sizeof(unsigned) <= kFlaggedPlace);
    if (plan::reads_a_in_place(S)) ptx::wait_for_previous_kernel();
    const auto own = static_cast<int>(multiplier_thread());
    const Rows rows = rows_of(own);
    const int warp = own / 32;
    shared_at<Entry>(kExpertTablePlace)[own] = {};
    const auto [choice, cycles] = cost(warp);
    // The model leaves out the memory traffic that smaller tiles add, so they must win clearly.
    auto* const bids = shared_at<unsigned>(kChoicePlace + sizeof(Choice));
    bids[warp] =
        bits_as<unsigned>(cycles * static_cast<float>(128 + warp)) / kMultiplierWarps * kMultiplierWarps + warp;
    ptx::sync_threads<kMultipliers>();
    const unsigned cut = __reduce_min_sync(~0U, bids[own % kMultiplierWarps]) % kMultiplierWarps;
    if (cut == choice.cut) *shared_at<Choice>(kChoicePlace) = choice;
    auto* const all = shared_at<Pieces>(kTermPlace);
    const Pieces pieces = all[own] = pieces_of(rows, params_.cuts.cuts[cut], S, kWidthStep);
    ptx::sync_threads<kMultipliers>();
    unsigned before = 0;
#pragma unroll 1
    for (int first = 0; first < params_.expert_count; first += 8) {
#pragma unroll
      for (int e = first; e < first + 8; ++e) {
        if (all[e].rows + (e < own ? 1 : 0) > pieces.rows) before += all[e].count;
      }
    }
    if (pieces.count != 0) list_tiles(own, rows, pieces, before);
  }

  [[nodiscard]] __device__ __forceinline__ const SharedLayout& layout() const {
    return params_.cuts.layouts[only(shared_at<Choice>(kChoicePlace)->layout)];
  }

  /// This block's in a round. A whole warp calls it.
  [[nodiscard]] __device__ __forceinline__ Place find(int round) const {
    const Entry& entry = shared_at<Entry>(kExpertTablePlace)[round];
    return {0,
            params_.first_expert + only<int>(entry.expert),
            {only(entry.a_first), only<int>(entry.a_rows)},
            only<int>(entry.skipped),
            {only(entry.b_first), only<int>(entry.b_rows)},
            __any_sync(~0U, entry.shares_b) != 0};
  }

 private:
  static constexpr bool kExchanged = plan::is_fp8_pair(S);
  static constexpr int kWidthStep = traits_of(S).width_step;

  /// A tile of this block.
  struct alignas(16) Entry {
    int a_first;
    int b_first;
    std::uint16_t a_rows;
    std::uint16_t b_rows;
    std::uint16_t expert;  ///< Among the launch's.
    std::uint8_t skipped;
    bool shares_b;
  };

  struct alignas(16) Choice {
    unsigned cut;
    unsigned layout;
    Deal deal;
  };

  /// A value that one lane has, or all, in such a way that the compiler knows it to be uniform.
  template <class T>
  __device__ static T only(T value) {
    return __reduce_max_sync(~0U, value);
  }

  [[nodiscard]] __device__ const Product& product() const { return params_.groups[0].product; }

  [[nodiscard]] __device__ __forceinline__ Rows rows_of(int index) const {
    if (index >= params_.expert_count) return {};
    return params_.experts.rows_of(params_.first_expert + index, (kExchanged ? product().b : product().a).rows);
  }

  /// Enters those of the block's tiles that are an expert's. `before` is the number of its first piece.
  __device__ __forceinline__ void list_tiles(int index, Rows rows, Pieces pieces, unsigned before) const {
    const Choice choice = *shared_at<Choice>(kChoicePlace);
    const Cut& cut = params_.cuts.cuts[choice.cut];
#pragma unroll 1
    for (unsigned round = 0; round < kMaxRounds; ++round) {
      const unsigned tile = choice.deal.tile(params_.first_round + round, blockIdx.x, gridDim.x);
      if (tile == Deal::kNone) return;
      const unsigned piece = cut.by_b_parts.divide(tile);
      if (piece - before >= pieces.count) continue;
      const auto start = static_cast<int>(first_copied_row(S, rows.first) + (piece - before) * pieces.rows);
      const auto column = static_cast<int>((tile - piece * cut.b_parts) * cut.b_rows);
      shared_at<Entry>(kExpertTablePlace)[round] = {
          start,
          column,
          static_cast<std::uint16_t>(min(static_cast<int>(pieces.rows), rows.first + rows.count - start)),
          static_cast<std::uint16_t>(min(cut.b_rows, (kExchanged ? product().a : product().b).rows - column)),
          static_cast<std::uint16_t>(index),
          static_cast<std::uint8_t>(max(rows.first - start, 0)),
          pieces.count > 1};
    }
  }

  /// A warp finds the cycles of one cut.
  [[nodiscard]] __device__ __forceinline__ std::pair<Choice, float> cost(unsigned index) const {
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
    for (int done = 0; done < params_.expert_count; done += 32) {
      const Pieces pieces = pieces_of(rows_of(done + static_cast<int>(threadIdx.x % 32)), cut, S, kWidthStep);
      const unsigned tokens = kExchanged ? cut.b_rows : pieces.rows;
      count += pieces.count;
      total += static_cast<float>(pieces.count) * cycles(tokens);
      narrowest = min(narrowest, pieces.count == 0 ? kMaxTokens : tokens);
      widest = max(widest, tokens);
    }
    for (int distance = 16; distance > 0; distance /= 2) total += __shfl_xor_sync(~0U, total, distance);
    widest = __reduce_max_sync(~0U, widest);
    const unsigned tiles = __reduce_add_sync(~0U, count) * cut.b_parts;
    const Deal deal{tiles / gridDim.x, tiles % gridDim.x};
    const Tally tally{__fdividef(total * static_cast<float>(cut.b_parts), static_cast<float>(gridDim.x)),
                      cycles(__reduce_min_sync(~0U, narrowest)), cycles(widest)};
    const bool fits = deal.rounds < params_.all_rounds;  // the first is chosen if none does
    return {{index, widest / kOctet - 1, deal}, fits ? tally.busiest(deal, gridDim.x, cut.b_parts) : 0x1p100F};
  }

  const Params& params_;
};

}  // namespace blockscale::cuda::sm90
