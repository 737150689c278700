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

  /// All multipliers call it. Then the whole block must wait for them, and the loaders need a proxy fence. The call's
  /// time includes that of fetching each of its instructions, so nothing is worked out twice.
  __device__ __forceinline__ void make() const {
    static_assert(kCutSizes.size() == kMultiplierWarps && kMaxExperts == kMultipliers);
    static_assert(kMaxRounds * sizeof(Entry) == kExpertTableBytes && sizeof(Trials) <= kExpertTablePlace);
    const unsigned own = multiplier_thread();
    Trials& trials = *shared_at<Trials>(0);
    try_cut(own / 32, trials[own / 32]);
    ptx::sync_threads<kMultipliers>();
    const unsigned cut = __reduce_min_sync(~0U, trials[own % kMultiplierWarps].bid) % kMultiplierWarps;
    *shared_at<Choice>(kChoicePlace) = trials[cut].choice;
    if (own < params_.expert_count) list_tiles(own, params_.cuts.at(cut, S), trials[cut]);
  }

  [[nodiscard]] __device__ __forceinline__ const SharedLayout& layout() const {
    return params_.cuts.layouts[only<int>(shared_at<Choice>(kChoicePlace)->layout)];
  }

  /// The block's tiles are at the end of its table, so it need not read that to know its last. A whole warp calls it.
  [[nodiscard]] __device__ __forceinline__ static int first_entry() {
    return only<int>(shared_at<Choice>(kChoicePlace)->first_entry);
  }

  /// A whole warp calls it.
  [[nodiscard]] __device__ __forceinline__ Place find(int index) const {
    const Entry& entry = shared_at<Entry>(kExpertTablePlace)[index];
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

  struct alignas(4) Choice {
    std::uint16_t layout;
    std::uint16_t first_entry;
  };

  /// An expert's pieces. Those of a greater rank come first: the wider, and of one width the earlier expert's.
  struct Ranked {
    unsigned count;
    unsigned rank;

    __device__ static Ranked of(Pieces pieces, unsigned expert) {
      return {pieces.count, pieces.rows * kMaxExperts + (kMaxExperts - 1 - expert)};
    }

    [[nodiscard]] __device__ Pieces pieces() const { return {count, rank / kMaxExperts}; }
  };

  /// What a cut makes of the experts.
  struct alignas(16) Trial {
    unsigned bid;  ///< The least wins. Its last bits are the cut's number.
    Choice choice;
    Deal deal;
    std::array<Ranked, kMaxExperts> ranked;
    std::array<Rows, kMaxExperts> rows;
  };

  using Trials = std::array<Trial, kCutSizes.size()>;  ///< They lie where the rings will.

  /// A value that one lane has, or all, in such a way that the compiler knows it to be uniform.
  template <class T>
  __device__ static T only(T value) {
    return __reduce_max_sync(~0U, value);
  }

  [[nodiscard]] __device__ const Product& product() const { return params_.groups[0].product; }

  /// A warp tries one.
  __device__ __forceinline__ void try_cut(unsigned index, Trial& trial) const {
    constexpr SchemeTraits kTraits = traits_of(S);
    const Cut cut = params_.cuts.at(index, S);
    if (plan::reads_a_in_place(S)) ptx::wait_for_previous_kernel();
    unsigned count = 0;
    unsigned widest = kOctet;
    unsigned total = 0;  // of cycles a stage, like the next two
    unsigned cheapest = ~0U;
    unsigned dearest = 0;
    int expert = static_cast<int>(threadIdx.x % 32);
#pragma unroll 1
    do {
      Rows rows =
          params_.experts.rows_of(params_.first_expert + min(expert, params_.expert_count - 1), params_.rows_of_a);
      if (expert >= params_.expert_count) rows.count = 0;
      const Pieces pieces = pieces_of(rows, cut, S, kWidthStep);
      trial.ranked[expert] = Ranked::of(pieces, expert);
      trial.rows[expert] = rows;
      const unsigned tokens = kExchanged ? cut.b.rows : pieces.rows;
      __builtin_assume(tokens <= kMaxTokens);
      const unsigned cycles = stage_cycles(kTraits, tokens) + params_.cuts.by_stages.divide(ending_cycles(tokens, 1));
      count += pieces.count;
      total += pieces.count * cycles;
      if (pieces.count != 0) {
        widest = max(widest, tokens);
        cheapest = min(cheapest, cycles);
        dearest = max(dearest, cycles);
      }
      expert += 32;
    } while ((expert & -32) < params_.expert_count);
    const unsigned tiles = __reduce_add_sync(~0U, count) * cut.b.parts;
    const unsigned rounds = params_.cuts.by_blocks.divide(tiles);
    const Deal deal{rounds, tiles - rounds * gridDim.x};
    const Tally tally{static_cast<float>(__reduce_add_sync(~0U, total)) * cut.b.parts_a_block,
                      static_cast<float>(__reduce_min_sync(~0U, cheapest)), static_cast<float>(only(dearest))};
    // The model leaves out the memory traffic that smaller tiles add, so they must win clearly.
    const float cost = tally.busiest(deal, gridDim.x, cut.b.parts) * static_cast<float>(128 + index);
    const bool fits = rounds < params_.all_rounds;  // the first is chosen if none does
    trial.bid = bits_as<unsigned>(fits ? cost : 0x1p100F) / kMultiplierWarps * kMultiplierWarps + index;
    const auto own_rounds = static_cast<int>(deal.rounds_of(blockIdx.x) - params_.first_round);
    trial.choice = {static_cast<std::uint16_t>(only(widest) / kOctet - 1),
                    static_cast<std::uint16_t>(kMaxRounds - min(max(own_rounds, 0), kMaxRounds))};
    trial.deal = deal;
  }

  /// Enters those of the block's tiles that are an expert's.
  __device__ __forceinline__ void list_tiles(int expert, const Cut& cut, const Trial& trial) const {
    constexpr int kAtOnce = 4;
    const Ranked own = trial.ranked[expert];
    const Pieces pieces = own.pieces();
    const Rows rows = trial.rows[expert];
    const Deal deal = trial.deal;
    unsigned before = 0;  // the number of its first piece
    int first = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int other = first; other < first + kAtOnce; ++other) {
        const Ranked others = trial.ranked[other];
        if (others.rank > own.rank) before += others.count;
      }
      first += kAtOnce;
    } while (first < params_.expert_count);
#pragma unroll 1
    for (unsigned index = trial.choice.first_entry, round = params_.first_round; index < kMaxRounds; ++index, ++round) {
      const unsigned tile = deal.tile(round, blockIdx.x, gridDim.x);
      const unsigned piece = cut.b.by_parts.divide(tile);
      if (piece - before >= pieces.count) continue;
      const auto start = static_cast<int>(first_copied_row(S, rows.first) + (piece - before) * pieces.rows);
      const auto column = static_cast<int>((tile - piece * cut.b.parts) * cut.b.rows);
      shared_at<Entry>(kExpertTablePlace)[index] = {
          start,
          column,
          static_cast<std::uint16_t>(min(static_cast<int>(pieces.rows), rows.first + rows.count - start)),
          static_cast<std::uint16_t>(min(cut.b.rows, (kExchanged ? product().a : product().b).rows - column)),
          static_cast<std::uint16_t>(expert),
          static_cast<std::uint8_t>(max(rows.first - start, 0)),
          pieces.count > 1};
    }
  }

  const Params& params_;
};

}  // namespace blockscale::cuda::sm90
