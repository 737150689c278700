// Loader warps that fill the rings with tokens and with the weights' codes.
#pragma once

#include "cuda/sm90/tile.cuh"

namespace blockscale::cuda::sm90 {

/// Weights stream through L2, and must not push out the tokens that every block reads again.
inline constexpr ptx::Eviction kWeightEviction = ptx::Eviction::first;

/// A warp asks L2 for the first stages of a block's prepared weights, a microsecond before the loaders could. That is
/// safe even while the kernel before this one still writes them.
template <Scheme S>
__device__ __forceinline__ void prefetch_opening(const Params& params, const Opening& opening) {
  constexpr int kStages = 2;  // more delay the block's own start
  constexpr int kRows = 32;
  constexpr int kPieces = kMaxTokens / kRows;
  const GroupParams& group = params.groups[opening.group];
  const Matrix& b = plan::is_fp8_pair(S) ? group.product.a : group.product.b;
  const int row = static_cast<int>(threadIdx.x % kPieces) * kRows;
  const auto ahead = static_cast<int>(threadIdx.x % 32 / kPieces);
  constexpr int kDepth = traits_of(S).depth;
  const int stage =
      (group.tiling.first_stage(static_cast<int>(ptx::block_in_cluster())) >> params.splits) * kDepth + ahead;
  if (b.tiled && row <= opening.b_last && ahead < kStages && stage * kStageK < b.cols) {
    ptx::prefetch_bytes(b.codes + Tiled::offset(opening.b_first + row, stage * kStageK, b.cols, b.bits),
                        kRows * kStageK / 8 * b.bits);
  }
  __syncwarp();
}

/// Calls fill(stage) as each slot comes free. Stages count from the start of K. A lone warp takes about ten cycles an
/// instruction, so whatever can be is worked out before.
///
/// With a `pause`, it asks for only that many stages until the multipliers have begun, whose instructions would else
/// queue behind the rest.
template <class Fill>
__device__ __forceinline__ void fill_stages(const Tile& tile, Ring& ring, Fill fill, int pause = 0) {
  const int held_back = tile.opens ? tile.first_stage + pause : -1;
  tile.wait_for_inputs();
#pragma unroll 1
  for (int stage = tile.first_stage; stage < tile.first_stage + tile.stages; ++stage) {
    if (pause != 0 && stage == held_back) Beginning::wait();
    ring.wait_released();
    fill(stage);
    __syncwarp();
    ring.advance();
  }
}

/// If it `Repairs`, it also looks at the tokens' flags, so that the multipliers need not wait for those.
template <bool Repairs>
__device__ __forceinline__ void load_expanded_tokens(const Tile& tile, Ring& ring, int pause) {
  const std::int64_t stage_bytes = std::int64_t{tile.group.expanded_octets} * kOctetBytes;
  const std::byte* from = tile.group.expanded + std::int64_t{tile.expanded_row() / kOctet} * kOctetBytes;
  const int bytes = ceil_div(tile.tokens.count, kOctet) * kOctetBytes;
  std::uint64_t flags = 0;
  const auto fill = [&](int stage) {
    if (Repairs && stage == tile.first_stage) flags = tile.own_flags();
    if (Repairs && stage == tile.first_stage + tile.stages - 1) {
      if (ptx::opaque_wide(flags) != 0) *shared_at<bool>(kFlaggedPlace) = true;
      __syncwarp();
    }
    if (!ptx::elect_one()) return;
    ptx::barrier_arrive_expecting(ring.filled(), bytes);
    ptx::tma_copy(ring.slot(), from + stage * stage_bytes, bytes, ring.filled(), ptx::Eviction::normal);
  };
  fill_stages(tile, ring, fill, pause);
}

/// Up to four bytes from any address.
__device__ __forceinline__ std::uint32_t read_word(const std::uint8_t* from, int bytes = 4) {
  std::uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) word |= i < bytes ? std::uint32_t{from[i]} << 8 * i : 0;
  return word;
}

/// A stage of an operand, and how it lies in a slot.
struct SlotShape {
  int row_bytes;
  int depth;  ///< It is this many times kStageK long.
  bool swizzled;
  int box_rows;
  int most_rows;
  bool suits_tma;       ///< Every operand that is routed to the kernel does.
  bool halves = false;  ///< The second half of a slot has the rows that come `Gate::half` after those of the first.
};

/// Copies a stage of some rows of an operand. Past the end of K it writes zeros.
template <SlotShape Slot>
struct CodeLoader {
  const Matrix& matrix;
  const MatrixSteps& steps;
  const CUtensorMap& map;
  Transport transport;
  Rows rows;
  ptx::Eviction eviction;

  /// also(stage) may add to each slot.
  template <class Also>
  __device__ __forceinline__ void load(const Tile& tile, Ring& ring, int pause, Also also) const {
    if (Slot.suits_tma || transport == Transport::tma) {
      if (ptx::elect_one()) ptx::prefetch_map(map);
      const Boxes boxes(*this, tile);
      const auto fill = [&](int stage) {
        also(stage);
        if (!ptx::elect_one()) return;
        ptx::barrier_arrive_expecting(ring.filled(), boxes.bytes);
        boxes.each(stage >> tile.params.splits, [&](int i, int3 at) {
          ptx::tma_copy_box(ring.slot() + i * Slot.box_rows * kSliceWidth, map, at, ring.filled(), eviction);
        });
      };
      fill_stages(tile, ring, fill, pause);
    } else if constexpr (!Slot.suits_tma) {
      fill_stages(tile, ring, [&](int stage) {
        also(stage);
#pragma unroll 1
        for (int row = 0; row < Slot.most_rows; row += kPartRows) {
          const std::uint8_t* first = matrix.codes + tile.expert * steps.codes + row_at(tile, row) * matrix.code_stride;
#pragma unroll 1
          for (int slice = 0; slice < kSlices; ++slice) {
            const ptx::Shared to = ring.slot() + (slice * round_up(rows.count, Slot.box_rows) + row) * kSliceWidth;
            gather(to, first, (stage >> tile.params.splits) * kSlices + slice);
          }
        }
        ring.publish_copies();
      });
    }
  }

 private:
  static constexpr int kSliceWidth = std::min(Slot.row_bytes / Slot.depth, kSliceBytes);
  static constexpr int kSlices = Slot.row_bytes / kSliceWidth;
  static constexpr int kBoxes = Slot.most_rows / Slot.box_rows;
  static constexpr int kPartRows = Slot.halves ? Slot.most_rows / 2 : Slot.most_rows;

  /// The operand's row that a row of the slot holds.
  [[nodiscard]] __device__ int row_at(const Tile& tile, int row) const {
    return rows.first + (Slot.halves && row >= kPartRows ? row - kPartRows + tile.gate().half : row);
  }

  /// Where TMA finds the rows. To it, prepared weights are one column of tiles.
  struct Boxes {
    int count;
    int bytes;
    int matrix;
    int2 step;  ///< From one slice to the next.
    std::array<int, kBoxes> tops;

    __device__ Boxes(const CodeLoader& loader, const Tile& tile)
        : count(kBoxes == 1 || Slot.halves ? kBoxes : ceil_div(loader.rows.count, Slot.box_rows)),
          bytes(count * box_height(loader.matrix, Slot.box_rows) * Slot.row_bytes),
          matrix(loader.steps.codes == 0 ? 0 : tile.expert),
          step(loader.matrix.tiled ? int2{0, Tiled::kRows} : int2{kSliceWidth, 0}) {
      const int stages = loader.matrix.tiled ? plan::stage_count(loader.matrix.cols) : 1;
#pragma unroll
      for (int i = 0; i < kBoxes; ++i) {
        const unsigned row = loader.row_at(tile, i * Slot.box_rows);
        tops[i] = static_cast<int>(row / Tiled::kRows * Tiled::kRows * stages + row % Tiled::kRows);
      }
    }

    template <class Visit>
    __device__ __forceinline__ void each(int stage, Visit visit) const {
#pragma unroll
      for (int i = 0; i < kBoxes; ++i) {
        if (i > 0 && i >= count) return;
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          const int steps = stage * kSlices + slice;
          visit(slice * count + i, int3{steps * step.x, tops[i] + steps * step.y, matrix});
        }
      }
    }
  };

  /// A lane copies 8 bytes of every second or fourth row.
  __device__ __forceinline__ void gather(ptx::Shared slot, const std::uint8_t* first_row, int slice) const {
    constexpr int kPieces = kSliceWidth / 8;
    constexpr int kStep = 32 / kPieces;
    const int first = static_cast<int>(threadIdx.x % 32 / kPieces);
    const int byte = static_cast<int>(threadIdx.x % 32 % kPieces) * 8;
    if (first >= kStep) return;
    const bool present = byte < min(matrix.cols - slice * kStageK, kStageK) * kSliceWidth / kStageK;
    const std::uint8_t* from = first_row + first * matrix.code_stride + (slice * kSliceWidth + byte);
    const std::int64_t step = kStep * matrix.code_stride;
    if (present && transport == Transport::async) {
#pragma unroll 4
      for (int r = first; r < rows.count; r += kStep, from += step) {
        ptx::copy_async<8>(slot + code_place<kSliceWidth, Slot.swizzled>(r, byte), from);
      }
      return;
    }
#pragma unroll 1
    for (int r = first; r < rows.count; r += kStep, from += step) {
      const uint2 words = present ? uint2{read_word(from), read_word(from + 4)} : uint2{};
      ptx::store_shared<4>(slot + code_place<kSliceWidth, Slot.swizzled>(r, byte), words.x);
      ptx::store_shared<4>(slot + code_place<kSliceWidth, Slot.swizzled>(r, byte) + 4, words.y);
    }
    ptx::fence_async_proxy();  // wgmma reads FP8 codes where they are
  }
};

}  // namespace blockscale::cuda::sm90
