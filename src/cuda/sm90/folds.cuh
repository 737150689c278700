// The scales of a stage of MXFP4 weights, as tables that take codes to E4M3. Loader warps make them, once for the four
// multiplier threads that share two rows.
#pragma once

#include "cuda/common/decoders.cuh"
#include "cuda/sm90/sums.cuh"
#include "cuda/sm90/tile.cuh"

namespace blockscale::cuda::sm90 {

/// Of two rows.
struct Folds {
  static constexpr int kBlocks = kStageK / kRun;

  std::array<std::array<uint2, kBlocks>, 2> tables;  ///< The eight magnitudes of a block.
  std::array<float, 2> factors;                      ///< What a row's sum must be multiplied by.
  std::uint32_t spread;    ///< A row of the warpgroup has scales too far apart. A row's first table is then its scales.
  std::uint32_t positive;  ///< A constant, which ptxas would make anew for each use if it knew it.

  /// A warp makes those of a warpgroup, from each row's four scale bytes.
  __device__ __forceinline__ static Folds of(const std::array<std::uint32_t, 2>& words) {
    Folds folds;
    bool spread = false;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const std::uint32_t even = __byte_perm(words[i], 0, 0x4240);
      const std::uint32_t odd = __byte_perm(words[i], 0, 0x4341);
      const std::uint32_t larger = __vmaxu2(even, odd);
      const std::uint32_t greatest = max(larger >> 16, larger & 0xFFFF);
      const std::uint32_t drops = greatest * 0x01010101U - words[i];
      // A NaN changes no bit of another row.
      spread |= greatest != E8M0::kNan && ((drops | drops + (15 - kMostDrop) * 0x01010101U) & 0xF0F0F0F0U) != 0;
      folds.factors[i] = factor(greatest);
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) folds.tables[i][j] = table(__byte_perm(drops, 0, 0x4440 + j));
    }
    folds.spread = __any_sync(~0U, spread);
    folds.positive = 0x40404040;
#pragma unroll
    for (int i = 0; i < 2; ++i) folds.tables[i][0].x = folds.spread != 0 ? words[i] : folds.tables[i][0].x;
    return folds;
  }

  /// Where scales are spread, it gives zeros for the other blocks.
  __device__ __forceinline__ void keep_only(int block) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      factors[i] = factor(tables[i][0].x >> 8 * block & 0xFF);
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) tables[i][j] = j == block ? table(0) : uint2{};
    }
  }

  /// Four codes as E4M3, with the opposite sign. A negative code picks the top bit of a byte, and not the byte.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t look_up(uint2 table, std::uint32_t codes) const {
    return ptx::permute(table.x, table.y, codes & 0x7777) + 2 * ptx::permute(positive, positive, codes);
  }

  /// In a slot of weights they follow the codes, in pieces of 16 bytes: first each pair of rows' first, and so on.
  __device__ static constexpr unsigned place(unsigned pair) { return kTileRows * kStageK / 2 + pair * 16; }

  __device__ __forceinline__ static Folds load(ptx::Shared from) {
    std::array<uint4, kPieces> pieces;
#pragma unroll
    for (int i = kPieces - 1; i >= 0; --i) pieces[i] = ptx::load_shared_16(from + i * kPieceStep);
    return bits_as<Folds>(pieces);
  }

  __device__ __forceinline__ void store(ptx::Shared to) const {
    const auto pieces = bits_as<std::array<uint4, kPieces>>(*this);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) ptx::store_shared_16(to + i * kPieceStep, pieces[i]);
  }

 private:
  static constexpr int kPieces = 5;
  static constexpr int kPieceStep = kTileRows / 2 * 16;

  /// With the greatest scale, a code stands for this many times its value, which takes it to the top of E4M3's range.
  static constexpr float kExcess = -64.0F;
  static constexpr std::uint32_t kMostDrop = 11;  ///< Down to here the least code stays a normal number.

  /// NaN's byte first gives infinity.
  __device__ static float factor(std::uint32_t byte) {
    const auto scale = bits_as<float>(max(byte << 23, 1U << 22));
    return fmaf(scale, 0.0F, scale / kExcess);
  }

  /// For a scale that is less than the greatest by `drop`. The first magnitude is zero whatever that is.
  __device__ static uint2 table(std::uint32_t drop) {
    return {0x6C686000U - drop * 0x08080800U, 0x7C787470U - drop * 0x08080808U};
  }
};

}  // namespace blockscale::cuda::sm90
