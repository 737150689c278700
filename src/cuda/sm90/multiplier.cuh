// Multiplier warpgroups decode weights in registers and multiply them by the expanded tokens.
#pragma once

#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace blockscale::cuda::sm90 {

/// Sums one tile. wgmma runs in batches of four; while one batch runs, the next one's weights are decoded.
template <int Bands, int Tokens>
class MainLoop {
 public:
  std::array<BandSums<Tokens>, Bands> sums{};

  __device__ MainLoop(const GroupParams& group, unsigned thread) : stages_(group.tiling.stages) {
    const unsigned block = thread % 4 * 2;
#pragma unroll
    for (unsigned i = 0; i < 2; ++i) {
      code_places_[i] = ptx::opaque(code_place(OwnedRows(thread).row(i), block));
      scale_places_[i] = ptx::opaque(scale_place(Bands, OwnedRows(thread).row(i), block));
    }
    const int present = group.blocks - (stages_ - 1) * kStageBlocks - static_cast<int>(block);
    last_scale_mask_ = present >= 2 ? 0xFFFF : present == 1 ? 0xFF : 0;
  }

  __device__ __forceinline__ void run(Ring& weights, Ring& tokens) {
    pin_sums();
    weights.wait_filled();
    read(weights.slot());
    int stage = 0;
    take_scales(0);
    decode(0);
#pragma unroll 1
    do {
      tokens.wait_filled();
      const std::uint64_t descriptor = wgmma::descriptor(tokens.slot(), plan::kMatrixBytes, kOctetBytes);
      issue(0, descriptor);
      weights.release();  // issuing needed every register that read() loaded
      weights.advance();
      ++stage;
#pragma unroll
      for (int batch = 1; batch < kBatches; ++batch) {
        wgmma::wait<1>();
        decode(batch);
        if (batch == kBatches - 1) {
          if (stage < stages_) weights.wait_filled();
          read(weights.slot());  // after the last stage this is junk, and unused
        }
        issue(batch, descriptor);
      }
      take_scales(stage);
      wgmma::wait<1>();
      decode(0);
      // With wgmma in flight across the loop's back edge, ptxas serializes a kernel of many widths. The other
      // warpgroup fills the gap.
      wgmma::wait<0>();
      tokens.release();
      tokens.advance();
    } while (stage < stages_);
    pin_sums();
  }

 private:
  static constexpr int kBatch = 4;
  static constexpr int kBatchWords = kBatch / 2 / Bands;  // a word of each row feeds two wgmma
  static constexpr int kBatches = 4 / kBatchWords;

  __device__ __forceinline__ void read(ptx::Shared slot) {
#pragma unroll
    for (int i = 0; i < 2 * Bands; ++i) {
      packed_[i] = {ptx::load_shared_16(slot + code_places_[i % 2] + code_place(i / 2 * kBandRows, 0)),
                    ptx::load_shared_2(slot + scale_places_[i % 2] + i / 2 * kStageScaleBytes)};
    }
  }

  /// Past the end of K, scales are junk that may be NaN. They are read as zero, which also cancels junk codes.
  __device__ __forceinline__ void take_scales(int stage) {
    const std::uint32_t mask = stage == stages_ - 1 ? last_scale_mask_ : 0xFFFF;
#pragma unroll
    for (int i = 0; i < 2 * Bands; ++i) pairs_[i] = BlockPair({packed_[i].codes, packed_[i].scales & mask});
  }

  __device__ __forceinline__ void decode(int batch) {
#pragma unroll
    for (int i = 0; i < kBatch / 2; ++i) {
      const int word = batch * kBatchWords + i / Bands;
      const uint4 upper = pairs_[i % Bands * 2].decode(word);
      const uint4 lower = pairs_[i % Bands * 2 + 1].decode(word);
      fragments_[batch % 2][2 * i] = {upper.x, lower.x, upper.y, lower.y};
      fragments_[batch % 2][2 * i + 1] = {upper.z, lower.z, upper.w, lower.w};
    }
#pragma unroll
    for (uint4& fragment : fragments_[batch % 2]) wgmma::pin(fragment);
  }

  __device__ __forceinline__ void issue(int batch, std::uint64_t descriptor) {
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int step = (batch * kBatchWords + i / 2 / Bands) * 2 + i % 2;  // 16 of K: two matrices
      wgmma::multiply_add<Tokens, kOctetBytes>(sums[i / 2 % Bands].data(), fragments_[batch % 2][i],
                                               wgmma::advance(descriptor, step * 2 * plan::kMatrixBytes));
    }
    wgmma::commit();
  }

  __device__ __forceinline__ void pin_sums() {
#pragma unroll
    for (int i = 0; i < Bands * Tokens / 2; ++i) wgmma::pin(sums[i % Bands][i / Bands]);
  }

  int stages_;
  std::uint32_t last_scale_mask_;
  std::array<unsigned, 2> code_places_;
  std::array<unsigned, 2> scale_places_;
  std::array<PackedPair, 2 * Bands> packed_;
  std::array<BlockPair, 2 * Bands> pairs_;
  std::array<std::array<uint4, kBatch>, 2> fragments_;
};

/// Sums on their way to BandStore::general: an item for each octet, and a second band in the second half.
using ParkedSums = std::array<float4, kMaxTokens / kOctet>;
inline constexpr int kParkedBand = kMaxTokens / kOctet / kMaxBands;

/// wgmma's width is part of the instruction, so each width has its own code. This finds it by bisection.
/// No sum leaves here in a register: ptxas could not place those to suit every width, and would serialize wgmma.
template <int Bands, int FewestOctets = 1, int MostOctets = kMaxTokens / kOctet / Bands>
__device__ __forceinline__ void sum_tile(const Tile& tile, Ring& weights, Ring& tokens,
                                         const std::array<BandFactors, Bands>& factors, ParkedSums& parked) {
  constexpr int kMiddle = (FewestOctets + MostOctets) / 2;
  if constexpr (FewestOctets == MostOctets) {
    MainLoop<Bands, MostOctets * kOctet> loop(tile.group, multiplier_thread());
    loop.run(weights, tokens);
    if (tile.group.output.direct) {
#pragma unroll
      for (int band = 0; band < Bands; ++band) {
        BandStore(tile, band, multiplier_thread()).direct<MostOctets * kOctet>(loop.sums[band], factors[band]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < Bands * MostOctets; ++i) {
        const float* sums = &loop.sums[i % Bands][i / Bands * 4];
        parked[i % Bands * kParkedBand + i / Bands] = {sums[0], sums[1], sums[2], sums[3]};
      }
    }
  } else if (tile.tokens.count <= kMiddle * kOctet) {
    sum_tile<Bands, FewestOctets, kMiddle>(tile, weights, tokens, factors, parked);
  } else {
    sum_tile<Bands, kMiddle + 1, MostOctets>(tile, weights, tokens, factors, parked);
  }
}

__device__ __forceinline__ void multiply_tile(const Tile& tile, Ring& weights, Ring& tokens) {
  ParkedSums parked;
  const int bands = tile.group.tiling.bands;
  const auto factors = [&](int band) { return BandFactors(tile, band, multiplier_thread()); };
  if (bands == 1) {
    sum_tile<1>(tile, weights, tokens, {factors(0)}, parked);
  } else {
    sum_tile<2>(tile, weights, tokens, {factors(0), factors(1)}, parked);
  }
  if (tile.group.output.direct) return;
#pragma unroll 1
  for (int band = 0; band < bands; ++band)
    BandStore(tile, band, multiplier_thread()).general(&parked[band * kParkedBand], factors(band));
}

}  // namespace blockscale::cuda::sm90
