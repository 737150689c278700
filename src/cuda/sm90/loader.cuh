// Loader warps fill the rings. Each has one job: a tile's tokens, its weights' codes, or half of its weights' scales.
#pragma once

#include "cuda/sm90/tile.cuh"

namespace blockscale::cuda::sm90 {

inline constexpr int kScaleWarps = 2;

/// Weights stream through L2, and must not push out the tokens that every block reads again.
inline constexpr ptx::Eviction kWeightEviction = ptx::Eviction::first;

template <class Fill>
__device__ __forceinline__ void fill_stages(const Tile& tile, Ring& ring, Fill fill) {
#pragma unroll 1
  for (int stage = 0; stage < tile.group.tiling.stages; ++stage) {
    ring.wait_released();
    fill(stage);
    __syncwarp();
    ring.advance();
  }
}

__device__ __forceinline__ void load_tokens(const Tile& tile, Ring& ring) {
  const std::int64_t stage_bytes = std::int64_t{ceil_div(tile.group.tokens, kOctet)} * kOctetBytes;
  const std::byte* from = tile.group.expanded + std::int64_t{tile.tokens.first / kOctet} * kOctetBytes;
  const int bytes = ceil_div(tile.tokens.count, kOctet) * kOctetBytes;
  fill_stages(tile, ring, [&](int stage) {
    if (!ptx::elect_one()) return;
    ptx::barrier_arrive_expecting(ring.filled(), bytes);
    ptx::tma_copy(ring.slot(), from + stage * stage_bytes, bytes, ring.filled(), ptx::Eviction::normal);
  });
}

/// Up to four bytes from any address.
__device__ __forceinline__ std::uint32_t read_bytes(const std::uint8_t* from, int count) {
  std::uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) word |= (i < count ? std::uint32_t{from[i]} : 0) << 8 * i;
  return word;
}

/// A lane copies one block of every fourth row.
__device__ __forceinline__ void gather_codes(const Tile& tile, ptx::Shared slot, int stage) {
  constexpr int kStep = 32 / kStageBlocks;
  const Weights& weights = tile.group.weights;
  const int row = static_cast<int>(threadIdx.x % 32 / kStageBlocks);
  const int block = static_cast<int>(threadIdx.x % kStageBlocks);
  if (stage * kStageBlocks + block >= tile.group.blocks) return;
  const std::uint8_t* from = weights.codes + (tile.weights.first + row) * weights.code_stride +
                             (stage * kStageRowBytes + code_place(0, block));
  const std::int64_t step = kStep * weights.code_stride;
  if (weights.code_transport == Transport::async) {
#pragma unroll 4
    for (int r = row; r < tile.weights.count; r += kStep, from += step) {
      ptx::copy_async<Nvfp4::kBlockBytes>(slot + code_place(r, block), from);
    }
  } else {
#pragma unroll 1
    for (int r = row; r < tile.weights.count; r += kStep, from += step) {
      const uint2 words = {read_bytes(from, 4), read_bytes(from + 4, 4)};
      ptx::store_shared_4(slot + code_place(r, block), words.x);
      ptx::store_shared_4(slot + code_place(r, block) + 4, words.y);
    }
  }
}

__device__ __forceinline__ void load_codes(const Tile& tile, const CUtensorMap& map, Ring& ring) {
  if (tile.group.weights.code_transport == Transport::tma) {
    if (ptx::elect_one()) ptx::prefetch_map(map);
    fill_stages(tile, ring, [&](int stage) {
      if (!ptx::elect_one()) return;
      ptx::barrier_arrive_expecting(ring.filled(), tile.group.tiling.bands * kBandRows * kStageRowBytes);
      ptx::tma_copy_box(ring.slot(), map, stage * kStageRowBytes, tile.weights.first, ring.filled(), kWeightEviction);
    });
  } else {
    fill_stages(tile, ring, [&](int stage) {
      gather_codes(tile, ring.slot(), stage);
      ring.publish_copies();
    });
  }
}

/// A thread of the two warps copies four scales, half of a stage's, from every 32nd row.
__device__ __forceinline__ void gather_scales(const Tile& tile, int part, Ring& ring) {
  constexpr int kStep = 32 * kScaleWarps / 2;
  constexpr int kBandSteps = kBandRows / kStep;
  const Weights& weights = tile.group.weights;
  const int row = static_cast<int>(part * 32 + threadIdx.x % 32) / 2;
  const int block = static_cast<int>(threadIdx.x % 2) * Interleaved::kBlocks;
  const auto offset = [&](int r, int b) {
    return scale_offset(weights.scale_layout, weights.scale_stride, r, b, tile.group.blocks);
  };
  const std::uint8_t* start = weights.scales + offset(tile.weights.first + row, block);
  const unsigned place = scale_place(tile.group.tiling.bands, row, block);
  const int rows_left = tile.weights.count - row;

  fill_stages(tile, ring, [&](int stage) {
    const int present = min(Interleaved::kBlocks, tile.group.blocks - stage * kStageBlocks - block);
#pragma unroll 1
    for (int first = 0; first < rows_left && present > 0; first += kBandRows) {
      const std::uint8_t* from = start + offset(first, stage * kStageBlocks);
      const std::int64_t step = offset(kStep, 0);
      const auto each_row = [&](auto act) {
#pragma unroll
        for (int i = 0; i < kBandSteps; ++i) {
          if (first + i * kStep < rows_left)
            act(i, ring.slot() + place + first * kStageBlocks + scale_place(0, i * kStep, 0));
        }
      };
      if (weights.scale_transport == Transport::async && present == Interleaved::kBlocks) {
        each_row([&](int i, ptx::Shared to) { ptx::copy_async<Interleaved::kBlocks>(to, from + i * step); });
      } else {
        std::array<std::uint32_t, kBandSteps> words{};
        each_row([&](int i, ptx::Shared) { words[i] = read_bytes(from + i * step, present); });
        each_row([&](int i, ptx::Shared to) { ptx::store_shared_4(to, words[i]); });
      }
    }
    ring.publish_copies();
  });
}

/// With TMA, each of the two warps has one band.
__device__ __forceinline__ void load_scales(const Tile& tile, int part, Ring& ring) {
  static_assert(kScaleWarps == kMaxBands);
  if (tile.group.weights.scale_transport != Transport::tma) {
    gather_scales(tile, part, ring);
  } else if (part * kBandRows >= tile.weights.count) {
    fill_stages(tile, ring, [&](int) { ring.publish(); });
  } else {
    const std::int64_t band_bytes =
        std::int64_t{ceil_div(tile.group.blocks, Interleaved::kBlocks)} * Interleaved::kAtomBytes;
    const std::uint8_t* from = tile.group.weights.scales + (tile.weights.first / kBandRows + part) * band_bytes;
    const unsigned place = scale_place(tile.group.tiling.bands, part * kBandRows, 0);
    fill_stages(tile, ring, [&](int stage) {
      if (!ptx::elect_one()) return;
      const std::int64_t done = std::int64_t{stage} * kStageScaleBytes;
      const int bytes = band_bytes - done < kStageScaleBytes ? Interleaved::kAtomBytes : kStageScaleBytes;
      ptx::barrier_arrive_expecting(ring.filled(), bytes);
      ptx::tma_copy(ring.slot() + place, from + done, bytes, ring.filled(), kWeightEviction);
    });
  }
}

}  // namespace blockscale::cuda::sm90
