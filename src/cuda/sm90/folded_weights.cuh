// MXFP4 weights from shared memory to wgmma's register operand, as E4M3.
//
// A row's greatest scale in a stage is left to multiply that stage's sum. E4M3 then holds each code times what remains
// of its own scale, so long as that is not too far below. A stage in which one is takes a pass for each of its blocks.
#pragma once

#include "cuda/common/decoders.cuh"
#include "cuda/sm90/sums.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace blockscale::cuda::sm90 {

/// A thread has eight codes of each block of its two rows: four from each half.
class FoldedWeights {
 public:
  static constexpr int kBlocks = kStageK / kRun;

  /// What each of four wgmma takes, and what each row's sum of them must be multiplied by.
  struct Pass {
    std::array<uint4, kBlocks> operands;
    std::array<float, 2> factors;
  };

  __device__ FoldedWeights(const Tile& tile, unsigned thread)
      : own_halves_(thread % 2 == 0 ? 0x5410 : 0x7632),
        code_place_(code_place<kRowBytes, true>(OwnedRows(thread).row(0), thread % 4 / 2 * 4)),
        barrier_(ptx::kFirstFreeBarrier + __reduce_max_sync(~0U, thread / 128)),
        last_stage_(plan::stage_count(tile.group.product.b.cols) - 1 - tile.first_stage),
        last_scales_(0x3210 & 0xFFFF >> 4 * (-tile.group.product.b.cols / kRun & (kBlocks - 1))) {
#pragma unroll
    for (unsigned i = 0; i < 2; ++i) {
      // The junk past the last row could look spread.
      const unsigned row = min(OwnedRows(thread).row(i), tile.weights.count - 1U);
      scale_places_[i] = ptx::opaque(kTileRows * kRowBytes + scale_place<kBlocks>(row, 0));
    }
  }

  /// Past the end of K, codes are zeros, and take the stage's first scale in place of junk.
  __device__ __forceinline__ void read(ptx::Shared slot, int stage) {
    code_place_ = ptx::opaque(code_place_);  // or each place that follows from it would take a register throughout
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const std::uint32_t word = ptx::load_shared<4>(slot + scale_places_[i]);
      const std::uint32_t bytes = ptx::permute(word, 0, stage == last_stage_ ? last_scales_ : 0x3210);
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) {
        const ptx::Shared from = slot + (code_place_ ^ (i * kRowBytes + j * 16));
        codes_[i][j] = ptx::permute(ptx::load_shared<4>(from), ptx::load_shared<4>(from + 8), own_halves_);
        scales_[i][j] = __byte_perm(bytes, 0, 0x4440 + j);
      }
      greatest_[i] = max(max(scales_[i][0], scales_[i][1]), max(scales_[i][2], scales_[i][3]));
    }
  }

  /// Whether any of the warpgroup's rows has scales too far apart. All its threads call it.
  [[nodiscard]] __device__ __forceinline__ bool is_spread() const {
    const auto drop = [&](int i) {
      const std::uint32_t least = min(min(scales_[i][0], scales_[i][1]), min(scales_[i][2], scales_[i][3]));
      return greatest_[i] == E8M0::kNan ? 0 : greatest_[i] - least;  // so NaN changes no bit of another row
    };
    // The vote tells the compiler that it is uniform.
    return __any_sync(~0U, ptx::sync_threads_or<128>(max(drop(0), drop(1)) > kMostDrop, barrier_)) != 0;
  }

  /// Makes zeros of the other blocks.
  __device__ __forceinline__ void keep_only(int block) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) {
        codes_[i][j] = j == block ? codes_[i][j] : 0;
        greatest_[i] = j == block ? scales_[i][j] : greatest_[i];
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ Pass fold() const {
    Pass pass{{}, {factor(greatest_[0]), factor(greatest_[1])}};
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      const uint2 upper = to_e4m3(codes_[0][j], greatest_[0] - scales_[0][j]);
      const uint2 lower = to_e4m3(codes_[1][j], greatest_[1] - scales_[1][j]);
      pass.operands[j] = {upper.x, lower.x, upper.y, lower.y};
    }
    wgmma::pin(pass.operands);
    wgmma::pin(pass.factors);
    return pass;
  }

 private:
  static constexpr int kRowBytes = kStageK / 2;

  /// With the greatest scale, a code stands for this many times its value, which takes it to the top of E4M3's range.
  static constexpr float kExcess = 64.0F;
  static constexpr std::uint32_t kMostDrop = 11;  ///< Down to here the least code stays a normal number.

  /// NaN's byte first gives infinity.
  __device__ static float factor(std::uint32_t byte) {
    const auto scale = bits_as<float>(max(byte << 23, 1U << 22));
    return fmaf(scale, 0.0F, scale / kExcess);
  }

  /// Magnitudes are looked up among eight bytes, the first of which is zero whatever the drop.
  __device__ __forceinline__ static uint2 to_e4m3(std::uint32_t codes, std::uint32_t drop) {
    const std::uint32_t small = 0x6C686000U - drop * 0x08080800U;
    const std::uint32_t large = 0x7C787470U - drop * 0x08080808U;
    const std::uint32_t magnitudes = codes & 0x77777777U;
    const auto four = [&](std::uint32_t chosen, std::uint32_t signs) {
      return ptx::permute(small, large, chosen) | (ptx::permute(codes << 4, codes, signs) & 0x80808080U);
    };
    return {four(magnitudes, 0xD9C8), four(magnitudes >> 16, 0xFBEA)};
  }

  unsigned own_halves_;
  unsigned code_place_;
  unsigned barrier_;
  int last_stage_;  ///< Of K, counted from the tile's first.
  unsigned last_scales_;
  std::array<unsigned, 2> scale_places_;
  std::array<std::array<std::uint32_t, kBlocks>, 2> codes_;
  std::array<std::array<std::uint32_t, kBlocks>, 2> scales_;
  std::array<std::uint32_t, 2> greatest_;
};

}  // namespace blockscale::cuda::sm90
