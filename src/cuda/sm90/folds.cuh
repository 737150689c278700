// The scales of a stage of MXFP4 weights, as tables that take codes to E4M3. Loader warps make them, once for the four
// multiplier threads that share two rows.
#pragma once

#include "cuda/common/decoders.cuh"
#include "cuda/sm90/sums.cuh"
#include "cuda/sm90/tile.cuh"

namespace blockscale::cuda::sm90 {

/// Those of two rows. A stage has `Depth` slices, of four blocks each.
template <int Depth>
class Folds {
 public:
  static constexpr int kBlocks = kStageK / kRun;

  using Scales = std::array<std::array<std::uint32_t, 2>, Depth>;  ///< By slice and row.
  using Tables = std::array<std::array<uint2, kBlocks>, 2>;        ///< A slice's: the eight magnitudes of each block.

  struct Head {
    std::array<float, 2> factors;  ///< What a row's sum must be multiplied by.
    std::uint32_t spread;    ///< A row of the warpgroup has scales too far apart. Its first tables are then its scales.
    std::uint32_t positive;  ///< A constant, which ptxas would make anew for each use if it knew it.
  };

  /// In a slot of weights they follow the codes, in pieces of 16 bytes: first each pair of rows' first, and so on.
  __device__ static constexpr unsigned place(unsigned pair) { return Depth * kTileRows * kStageK / 2 + pair * 16; }

  /// A warp makes those of a warpgroup.
  __device__ __forceinline__ static void make(const Scales& scales, ptx::Shared to) {
    const std::array greatest{greatest_of(scales, 0), greatest_of(scales, 1)};
    const auto drops = [&](int slice, int i) { return greatest[i] * 0x01010101U - scales[slice][i]; };
    bool spread = false;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      std::uint32_t all = 0;
#pragma unroll
      for (int slice = 0; slice < Depth; ++slice)
        all |= drops(slice, i) | drops(slice, i) + (15 - kMostDrop) * 0x01010101U;
      spread |= greatest[i] != E8M0::kNan && (all & 0xF0F0F0F0U) != 0;  // a NaN changes no bit of another row
    }
    const Head head{
        {factor(greatest[0]), factor(greatest[1])}, static_cast<std::uint32_t>(__any_sync(~0U, spread)), 0x40404040};
    ptx::store_shared_16(to, bits_as<uint4>(head));
#pragma unroll
    for (int piece = 0; piece < Depth * kPieces; ++piece) {
      const int slice = piece / kPieces;
      const int i = piece / 2 % 2;
      const auto of = [&](int block) { return table(__byte_perm(drops(slice, i), 0, 0x4440 + block)); };
      std::array two{of(piece % 2 * 2), of(piece % 2 * 2 + 1)};
      if (piece % 2 == 0) two[0].x = head.spread != 0 ? scales[slice][i] : two[0].x;
      ptx::store_shared_16(to + (1 + piece) * kPieceStep, bits_as<uint4>(two));
    }
  }

  __device__ __forceinline__ static Head load_head(ptx::Shared from) {
    return bits_as<Head>(ptx::load_shared_16(from));
  }

  __device__ __forceinline__ static Tables load_tables(ptx::Shared from, int slice) {
    std::array<uint4, kPieces> pieces;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) pieces[i] = ptx::load_shared_16(from + (1 + slice * kPieces + i) * kPieceStep);
    return bits_as<Tables>(pieces);
  }

  /// Where scales are spread, it gives zeros for all blocks but one, which may be in another slice.
  __device__ __forceinline__ static void keep_only(int block, Tables& tables, std::array<float, 2>& factors) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (block >= 0 && block < kBlocks) factors[i] = factor(tables[i][0].x >> 8 * block & 0xFF);
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) tables[i][j] = j == block ? table(0) : uint2{};
    }
  }

  /// Four codes as E4M3, with the opposite sign. A negative code picks the top bit of a byte, and not the byte.
  __device__ __forceinline__ static std::uint32_t look_up(const Head& head, uint2 table, std::uint32_t codes) {
    return ptx::permute(table.x, table.y, codes & 0x7777) + 2 * ptx::permute(head.positive, head.positive, codes);
  }

 private:
  static constexpr int kPieces = sizeof(Tables) / sizeof(uint4);
  static constexpr int kPieceStep = kTileRows / 2 * sizeof(uint4);

  /// With the greatest scale, a code stands for this many times its value, which takes it to the top of E4M3's range.
  static constexpr float kExcess = -64.0F;
  static constexpr std::uint32_t kMostDrop = 11;  ///< Down to here the least code stays a normal number.

  __device__ __forceinline__ static std::uint32_t greatest_of(const Scales& scales, int row) {
    std::uint32_t two = 0;
#pragma unroll
    for (const auto& slice : scales)
      two = __vimax3_u16x2(two, __byte_perm(slice[row], 0, 0x4240), __byte_perm(slice[row], 0, 0x4341));
    return max(two >> 16, two & 0xFFFF);
  }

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
