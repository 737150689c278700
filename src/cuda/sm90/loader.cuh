// Loader warps that fill the rings with tokens and with the weights' codes.
#pragma once

#include "cuda/sm90/tile.cuh"

namespace blockscale::cuda::sm90 {

/// Weights stream through L2, and must not push out the tokens that every block reads again.
inline constexpr ptx::Eviction kWeightEviction = ptx::Eviction::first;

/// Calls fill(stage) as each slot comes free. Stages count from the start of K. A lone warp takes about ten cycles an
/// instruction, so whatever can be is worked out before.
template <class Fill>
__device__ __forceinline__ void fill_stages(const Tile& tile, Ring& ring, Fill fill) {
  tile.wait_for_inputs();
#pragma unroll 1
  for (int stage = tile.first_stage; stage < tile.first_stage + tile.stages; ++stage) {
    ring.wait_released();
    fill(stage);
    __syncwarp();
    ring.advance();
  }
}

__device__ __forceinline__ void load_expanded_tokens(const Tile& tile, Ring& ring) {
  const std::int64_t stage_bytes = std::int64_t{ceil_div(tile.group.product.a.rows, kOctet)} * kOctetBytes;
  const std::byte* from = tile.group.expanded + std::int64_t{tile.tokens.first / kOctet} * kOctetBytes;
  const int bytes = ceil_div(tile.tokens.count, kOctet) * kOctetBytes;
  fill_stages(tile, ring, [&](int stage) {
    if (!ptx::elect_one()) return;
    ptx::barrier_arrive_expecting(ring.filled(), bytes);
    ptx::tma_copy(ring.slot(), from + stage * stage_bytes, bytes, ring.filled(), ptx::Eviction::normal);
  });
}

/// Four bytes from any address.
__device__ __forceinline__ std::uint32_t read_word(const std::uint8_t* from) {
  std::uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) word |= std::uint32_t{from[i]} << 8 * i;
  return word;
}

/// Copies a stage of some rows of an operand. Past the end of K it writes zeros.
template <int RowBytes, int BoxRows, int MostRows>
struct CodeLoader {
  const Matrix& matrix;
  const CUtensorMap& map;
  Transport transport;
  Rows rows;
  ptx::Eviction eviction;

  __device__ __forceinline__ void load(const Tile& tile, Ring& ring) const {
    if (transport == Transport::tma) {
      if (ptx::elect_one()) ptx::prefetch_map(map);
      const Boxes boxes(*this);
      fill_stages(tile, ring, [&](int stage) {
        if (!ptx::elect_one()) return;
        ptx::barrier_arrive_expecting(ring.filled(), boxes.count * BoxRows * RowBytes);
        boxes.each(stage >> tile.splits, [&](int i, int x, int y) {
          ptx::tma_copy_box(ring.slot() + i * BoxRows * RowBytes, map, x, y, ring.filled(), eviction);
        });
      });
    } else {
      fill_stages(tile, ring, [&](int stage) {
        gather(ring.slot(), stage >> tile.splits);
        ring.publish_copies();
      });
    }
  }

 private:
  /// Where TMA finds the rows. To it, prepared weights are one column of tiles.
  struct Boxes {
    int count;
    int2 step;  ///< From one stage to the next.
    std::array<int, MostRows / BoxRows> tops;

    __device__ explicit Boxes(const CodeLoader& loader)
        : count(MostRows == BoxRows ? 1 : ceil_div(loader.rows.count, BoxRows)),
          step(loader.matrix.tiled ? int2{0, Tiled::kRows} : int2{RowBytes, 0}) {
      const int stages = loader.matrix.tiled ? plan::stage_count(loader.matrix.cols) : 1;
#pragma unroll
      for (int i = 0; i < MostRows / BoxRows; ++i) {
        const unsigned row = loader.rows.first + i * BoxRows;
        tops[i] = static_cast<int>(row / Tiled::kRows * Tiled::kRows * stages + row % Tiled::kRows);
      }
    }

    template <class Visit>
    __device__ __forceinline__ void each(int stage, Visit visit) const {
#pragma unroll
      for (int i = 0; i < MostRows / BoxRows; ++i) {
        if (i == 0 || i < count) visit(i, stage * step.x, tops[i] + stage * step.y);
      }
    }
  };

  /// A lane copies 8 bytes of every second or fourth row.
  __device__ __forceinline__ void gather(ptx::Shared slot, int stage) const {
    constexpr int kPieces = RowBytes / 8;
    constexpr int kStep = 32 / kPieces;
    const int first = static_cast<int>(threadIdx.x % 32 / kPieces);
    const int byte = static_cast<int>(threadIdx.x % 32 % kPieces) * 8;
    if (first >= kStep) return;
    const bool present = byte < min(matrix.cols - stage * kStageK, kStageK) * RowBytes / kStageK;
    const std::uint8_t* from = matrix.codes + (rows.first + first) * matrix.code_stride + (stage * RowBytes + byte);
    const std::int64_t step = kStep * matrix.code_stride;
    if (present && transport == Transport::async) {
#pragma unroll 4
      for (int r = first; r < rows.count; r += kStep, from += step) {
        ptx::copy_async<8>(slot + code_place<RowBytes>(r, byte), from);
      }
      return;
    }
#pragma unroll 1
    for (int r = first; r < rows.count; r += kStep, from += step) {
      const uint2 words = present ? uint2{read_word(from), read_word(from + 4)} : uint2{};
      ptx::store_shared<4>(slot + code_place<RowBytes>(r, byte), words.x);
      ptx::store_shared<4>(slot + code_place<RowBytes>(r, byte) + 4, words.y);
    }
    ptx::fence_async_proxy();  // wgmma reads FP8 codes where they are
  }
};

}  // namespace blockscale::cuda::sm90
