// The endings that are not plain take a run of a row at a time. So a tile is first stored as any other, but into shared
// memory, in slots that the loaders hand over empty.
#pragma once

#include <utility>

#include "cuda/common/endings.cuh"
#include "cuda/sm90/sums.cuh"
#include "cuda/sm90/tile.cuh"

namespace blockscale::cuda::sm90 {

/// A slot of 16-bit tokens is as large as the tile's results. Where a and b are exchanged it is smaller, and each
/// warpgroup takes one. A cluster's blocks have one tile, and need none.
template <bool Exchanged>
__device__ __forceinline__ int staging_slots(const Tile& tile) {
  return is_staged(tile) && tile.params.cluster == 1 ? (Exchanged ? 2 : 1) : 0;
}

/// For the warps that fill the tokens' ring, after a tile's last stage.
template <bool Exchanged>
__device__ __forceinline__ void hand_over_slots(const Tile& tile, Ring& ring) {
#pragma unroll 1
  for (int i = 0; i < staging_slots<Exchanged>(tile); ++i) {
    ring.wait_released();
    ring.publish();
    ring.advance();
  }
}

/// A tile's 16-bit results in shared memory, as rows of the output. They are padded, or else their parts permuted, so
/// that a warp's stores meet no conflict of banks. Both numbers count elements.
template <bool Exchanged>
struct StagedRows {
  int stride;

  __device__ explicit StagedRows(const Tile& tile)
      : stride(Exchanged ? round_up(tile.tokens.count, kFp8Box) + kRunLength : kTileRows) {}

  [[nodiscard]] __device__ int place(unsigned row, unsigned column) const {
    return static_cast<int>(Exchanged ? row % (kTileRows / 2) * stride + column
                                      : row * stride + (column ^ (row & 6) * 8));
  }
};

/// The room for those rows.
template <bool Exchanged>
class Staging : public StagedRows<Exchanged> {
 public:
  /// The ring is just past the tile's last stage. If the tile is staged, this waits for the room.
  __device__ __forceinline__ Staging(const Tile& tile, Ring ring) : StagedRows<Exchanged>(tile) {
    start_ = start_in_cluster();
    if (staging_slots<Exchanged>(tile) == 0) return;
    ring.wait_filled();
    start_ = ring.slot();
    if constexpr (Exchanged) {
      ring.advance();
      ring.wait_filled();
      if (is_second()) start_ = ring.slot();
    }
  }

  [[nodiscard]] __device__ static ptx::Shared start_in_cluster() {
    return ptx::shared_address(shared_memory) + kParkedBytes + (is_second() ? kHalfBytes : 0);
  }

  [[nodiscard]] __device__ void* start() const { return __cvta_shared_to_generic(start_); }

  /// It is one loop for all widths. A warpgroup, or where a and b are exchanged a warp, reads only what it stored, so
  /// that the other can go on multiplying. Two warps cannot hide a latency, so it reads a step ahead.
  __device__ __forceinline__ void finish(const Tile& tile, OctetShare share) const {
    const Epilogue epilogue = tile.epilogue();
    const auto thread = static_cast<int>(multiplier_thread());
    const Rows rows = Exchanged ? tile.weights : tile.tokens;
    const Rows columns = Exchanged ? tile.tokens : tile.weights;
    share.rank = __reduce_max_sync(~0U, share.rank);  // or ptxas reads it anew in each step
    const auto read = [&](int step) BLOCKSCALE_INLINE_LAMBDA {
      const int row = Exchanged ? thread / 32 * 16 + step % 4 * 4 + thread % 32 / 8
                                : share[step * 4 + thread % 128 / 32] * kOctet + thread % 32 / 4;
      const int column =
          Exchanged ? share[step / 4 * 16 + thread % 8 * 2] * kOctet : (thread / 128 * 4 + thread % 4) * kRunLength;
      const bool present = row >= tile.skipped && row < rows.count && column < columns.count;
      return Run{load_run_pairs(start_ + (present ? 2 * this->place(row, column) : 0)), row, column, present};
    };
    Exchanged ? __syncwarp() : ptx::sync_warpgroup();
    Run next = read(0);
    store_runs<1>(epilogue, [&](auto store) BLOCKSCALE_INLINE_LAMBDA {
#pragma unroll 1
      for (int step = 0; share[Exchanged ? step / 4 * 16 : step * 4] * kOctet < tile.tokens.count; ++step) {
        const Run run = std::exchange(next, read(step + 1));
        store(run.pairs, rows.first + run.row, columns.first + run.column, run.present);
      }
    });
  }

  __device__ __forceinline__ static void release(const Tile& tile, Ring ring) {
#pragma unroll 1
    for (int i = 0; i < staging_slots<Exchanged>(tile); ++i) {
      ring.release_after_loads();
      ring.advance();
    }
  }

 private:
  struct Run {
    RunPairs pairs;
    int row;
    int column;
    bool present;
  };

  /// In a cluster, the results follow the parked sums.
  static constexpr int kParkedBytes = (kMaxTokens / kOctet + 1) * kMultipliers * sizeof(float4);
  static constexpr int kHalfBytes = kTileRows * (kMaxTokens + kRunLength);
  static_assert(kParkedBytes + 2 * kHalfBytes <= kTermPlace);

  __device__ static bool is_second() { return Exchanged && multiplier_thread() >= kMultipliers / 2; }

  ptx::Shared start_;
};

}  // namespace blockscale::cuda::sm90
