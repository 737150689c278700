// A tile, and how a stage of it lies in shared memory. Every warp role shares these.
#pragma once

#include "cuda/sm90/expert_schedule.cuh"

namespace blockscale::cuda::sm90 {

/// Whatever a tile holds past the counts of its rows is junk, and is never stored.
struct Tile {
  const Params& params;
  const GroupParams& group;
  int group_index;
  int expert;
  Rows weights;
  Rows tokens;
  int skipped;      ///< The first tokens, which are another expert's.
  int first_stage;  ///< This block's share of K.
  int stages;
  bool waits;
  bool shares_b;       ///< Other tiles read its rows of b too.
  bool opens = false;  ///< It is the block's first.

  /// With the expert's part of each operand.
  [[nodiscard]] __device__ Matrix a() const { return part_of(group.product.a, params.experts.a, expert); }
  [[nodiscard]] __device__ Matrix b() const { return part_of(group.product.b, params.experts.b, expert); }
  [[nodiscard]] __device__ Epilogue epilogue() const {
    return part_of(group.product.epilogue, params.experts.epilogue, expert);
  }

  [[nodiscard]] __device__ const Gate& gate() const { return group.product.epilogue.gate; }

  /// Where the first token is in the expansion.
  [[nodiscard]] __device__ int expanded_row() const { return expert * params.expanded_rows_apart + tokens.first; }

  /// The expansion's, from the first token on, or null.
  [[nodiscard]] __device__ const std::uint8_t* flags() const {
    return group.token_flags == nullptr ? nullptr : group.token_flags + expanded_row();
  }

  /// Those of as many octets as a warp has lanes, or 0.
  [[nodiscard]] __device__ std::uint64_t own_flags() const {
    const auto lane = static_cast<int>(threadIdx.x % 32);
    if (group.token_flags == nullptr || lane * kOctet >= tokens.count) return 0;
    return reinterpret_cast<const std::uint64_t*>(flags())[lane];
  }

  /// Comes before any use of global memory, and as late as it can, so that all else is ready when the wait ends.
  __device__ void wait_for_inputs() const {
    if (!waits) return;
    ptx::wait_for_previous_kernel();
    if (!params.ends_pass) ptx::allow_next_kernel();
  }
};

/// Calls visit(tile) for each of a block's tiles. A whole warp calls it.
/// An expansion kernel lets this one start only after the stream's earlier work, so then only its reader `waits`.
template <Scheme S, class Routed, class Visit>
__device__ __forceinline__ void for_each_tile(const Params& params, int block, Routed routed, bool waits, Visit visit) {
  constexpr bool kExchanged = plan::is_fp8_pair(S);
  constexpr bool kInPlace = plan::reads_a_in_place(S);
  plan::TileWalk walk(params.schedule, block, routed ? ExpertSchedule<S>::first_entry() : 0);
  if (walk.round() == kMaxRounds) return;
  const Opening& opening = params.openings[block];
  bool opens = true;
  while (true) {
    Place place;
    if (routed) {
      place = ExpertSchedule<S>(params).find(walk.round());
    } else if (opens) {
      place = opening.place();
    } else [[unlikely]] {  // which keeps its code out of the way at the start
      const GroupParams& group = params.groups[walk.group()];
      const auto& [a, b, epilogue] = group.product;
      place = place_of(walk.group(), group.tiling, walk.tile(), {a.rows, b.rows}, kExchanged);
    }
    const GroupParams& group = params.groups[place.group];
    const Tiling& tiling = group.tiling;
    const auto rank = static_cast<int>(ptx::block_in_cluster());
    visit(Tile{params, group, place.group, place.expert, kExchanged ? place.a_rows : place.b_rows,
               kExchanged ? place.b_rows : place.a_rows, place.skipped, tiling.first_stage(rank),
               tiling.stages + (rank < tiling.extra_stages ? 1 : 0), !params.continues_pass && (kInPlace || waits),
               place.shares_b, opens});
    opens = false;
    if (routed) {
      if (walk.next_round() == kMaxRounds) return;
    } else if (opening.is_only || !walk.advance()) {
      return;
    }
  }
}

__device__ __forceinline__ bool is_staged(const Tile& tile) {
  return tile.group.product.epilogue.ending != Ending::plain;
}

/// The way that a tile's sums take to the output.
struct Way {
  enum Flag : std::uint8_t { kDirect = 1, kBare = 2, kStaged = 4, kBuffered = 8 };

  int flags;

  __device__ static Way of(const Tile& tile) {
    const int direct = (tile.params.cluster == 1 ? kDirect : 0) | (tile.group.bare ? kBare : 0);
    return {(tile.group.direct ? direct : 0) | (sm90::is_staged(tile) ? kStaged : 0) |
            (tile.group.buffered ? kBuffered : 0)};
  }

  /// They are stored from where wgmma leaves them.
  [[nodiscard]] __device__ bool is_direct() const { return (flags & kDirect) != 0; }

  /// DirectStore alone can scale and round them.
  [[nodiscard]] __device__ bool is_bare() const { return (flags & kBare) != 0; }

  [[nodiscard]] __device__ bool is_staged() const { return (flags & kStaged) != 0; }

  [[nodiscard]] __device__ bool is_buffered() const { return (flags & kBuffered) != 0; }

  /// They wait for the loop that serves any output.
  [[nodiscard]] __device__ bool is_parked() const { return !is_direct() && !is_bare(); }
};

/// A tile's place and way, kept in one register of a warp while the main loop needs the others. Each lane has a part.
class StowedTile {
 public:
  __device__ explicit StowedTile(const Tile& tile) : params_(tile.params) {
    const std::array parts{tile.group_index,  tile.expert,       tile.weights.first, tile.weights.count,
                           tile.tokens.first, tile.tokens.count, tile.skipped,       Way::of(tile).flags};
    const unsigned lane = ptx::opaque(threadIdx.x) % 32;
#pragma unroll
    for (unsigned i = 0; i < parts.size(); ++i) own_ = lane == i ? parts[i] : own_;
  }

  /// It has no stages left. A whole warp calls it.
  [[nodiscard]] __device__ __forceinline__ Tile tile() const {
    const int group = part(0);
    return {
        params_, params_.groups[group], group, part(1), {part(2), part(3)}, {part(4), part(5)}, part(6), 0, 0, false,
        false};
  }

  [[nodiscard]] __device__ int token_count() const { return part(5); }
  [[nodiscard]] __device__ Way way() const { return {part(7)}; }

 private:
  /// Reductions give uniform registers, and shuffles do not.
  [[nodiscard]] __device__ int part(unsigned i) const {
    return __reduce_add_sync(~0U, ptx::opaque(threadIdx.x) % 32 == i ? own_ : 0);
  }

  const Params& params_;
  int own_ = 0;
};

/// The octets of a tile that one block of a cluster stores. The blocks take turns, `1 << shift` octets at a time.
struct OctetShare {
  int blocks;
  int shift;
  int rank = static_cast<int>(ptx::opaque(ptx::block_in_cluster()));  ///< Or each use would read it anew, slowly.

  [[nodiscard]] __device__ int operator[](int index) const {
    const int turn = index >> shift;
    return ((turn * blocks + rank - turn) << shift) + index;
  }
};

/// The row of a slot that holds the codes for a column of the tile.
__device__ __forceinline__ unsigned slot_row(const Gate& gate, unsigned column) {
  return gate.half == 0 ? column : column / 2 + column % 2 * (kTileRows / 2);
}

/// A slot holds the codes of each row, perhaps swizzled as TMA does it. A slot of FP8 tokens is the same.
template <int RowBytes, bool Swizzled>
__device__ constexpr unsigned code_place(unsigned row, unsigned byte) {
  return row * RowBytes + (Swizzled ? byte ^ row * RowBytes / kSliceBytes * 16 % RowBytes : byte);
}

/// After a slot's weights come their scale bytes, interleaved, `Blocks` for each row.
template <int Blocks>
__device__ constexpr unsigned scale_place(unsigned row, unsigned block) {
  return Interleaved::offset<unsigned>(row, block, Blocks);
}

/// Or FP32 scales: one for each of those rows, and then one for each token or for each 64 of them.
__device__ constexpr unsigned row_scale_place(unsigned row) { return kTileRows * kStageK + row * sizeof(float); }
__device__ constexpr unsigned token_scale_place(unsigned index) { return row_scale_place(kTileRows + index); }

}  // namespace blockscale::cuda::sm90
