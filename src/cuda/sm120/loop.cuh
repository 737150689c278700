// The main loop on block-scaled mma.sync. A warp has a quarter of a tile's weight rows, as operand A, and every second
// chunk of its tokens.
#pragma once

#include "cuda/blackwell/loader.cuh"

namespace blockscale::cuda::sm120 {

using namespace blackwell;
using isa::Element;

inline constexpr int kMostChunks = 4;  ///< Of a warp.

/// For each octet of a chunk, and each 16 weight rows.
using ChunkFragments = std::array<std::array<float4, 2>, 2>;
using Fragments = std::array<ChunkFragments, kMostChunks>;

struct WarpPlace {
  int quarter;      ///< Of the weight rows.
  int first_token;  ///< 0 or 16: where its chunk starts in each 32 tokens.
};

template <Mma M, Element Weight, Element Token>
class Loop {
 public:
  __device__ __forceinline__ Loop(const Params& params, const Tile& tile, WarpPlace place)
      : slot_(params.plan.slot),
        place_(place),
        lane_(ptx::opaque(threadIdx.x) % 32),
        packed_weights_(params.groups[tile.group].product.b.bits < 8),
        packed_tokens_(params.groups[tile.group].product.a.bits < 8) {}

  /// Adds a stage to the sums of the warp's first `Chunks` chunks.
  template <int Chunks>
  __device__ __forceinline__ void add(ptx::Shared stage, Fragments& sums) const {
    const Weights weights = load_weights(stage);
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      if constexpr (M == Mma::fp8_blocks) {
        ChunkFragments block{};
        multiply(weights, stage, i, block);
        add_scaled(block, stage, i, sums[i]);
      } else {
        multiply(weights, stage, i, sums[i]);
      }
    }
  }

 private:
  static constexpr int kRowBytes = row_bytes_of(M);
  static constexpr int kSteps = kRowBytes / 32;
  static constexpr int kAtoms = atoms_of(M);

  /// For each 16 rows.
  struct Weights {
    std::array<std::array<uint4, kSteps>, 2> codes;
    std::array<std::array<std::uint32_t, kAtoms>, 2> scales;
  };

  /// The lane names 16 bytes of a row that has its own place among eight. TMA has swizzled them by that place.
  template <Element E>
  [[nodiscard]] __device__ __forceinline__ uint4 load_codes(ptx::Shared rows, unsigned row, unsigned sixteen,
                                                            bool packed) const {
    const ptx::Shared from = rows + row * kRowBytes + 16 * (sixteen ^ (kRowBytes == 128 ? lane_ % 8 : lane_ / 2 % 4));
    if constexpr (M != Mma::mixed || E == Element::e4m3) {
      return isa::load_matrices<8>(from);
    } else if constexpr (E == Element::e2m1) {
      const uint4 v = isa::load_matrices<4>(from);
      return {v.x << 2, v.y << 2, v.z << 2, v.w << 2};  // the instruction wants them in the middle of their bytes
    } else {
      if (packed) return isa::load_matrices<6>(from);
      constexpr std::uint32_t kCodes = 0x3F3F3F3F;
      const uint4 v = isa::load_matrices<8>(from);
      return {v.x & kCodes, v.y & kCodes, v.z & kCodes, v.w & kCodes};
    }
  }

  /// Of a row of one of a tile's quarters.
  __device__ static std::uint32_t load_scales(ptx::Shared atom, int quarter, unsigned row) {
    return isa::load_word(atom + row * 16 + quarter * 4);
  }

  /// Block FP8 multiplies with scales of 1. That form is said to be twice as fast as the plain one on GeForce.
  __device__ static std::uint32_t mma_scales(ptx::Shared atoms, int atom, int quarter, unsigned row) {
    return M == Mma::fp8_blocks ? kUnitScales : load_scales(atoms + atom * Interleaved::kAtomBytes, quarter, row);
  }

  [[nodiscard]] __device__ __forceinline__ Weights load_weights(ptx::Shared stage) const {
    Weights weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = 32 * place_.quarter + 16 * half;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        weights.codes[half][step] =
            load_codes<Weight>(stage, first + lane_ % 16, 2 * step + lane_ / 16, packed_weights_);
      }
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) {
        weights.scales[half][atom] =
            mma_scales(stage + slot_.weight_scales_at, atom, place_.quarter, 16 * half + lane_ / 4 + lane_ % 2 * 8);
      }
    }
    return weights;
  }

  __device__ __forceinline__ void multiply(const Weights& weights, ptx::Shared stage, int quarter,
                                           ChunkFragments& sums) const {
    std::array<std::uint32_t, 2> scales{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int block = step * 4 * kAtoms / kSteps;
      const uint4 codes =
          load_codes<Token>(stage + slot_.tokens_at, 32 * quarter + place_.first_token + lane_ % 8 + lane_ / 16 * 8,
                            2 * step + lane_ / 8 % 2, packed_tokens_);
#pragma unroll
      for (int octet = 0; octet < 2; ++octet) {
        if (block % 4 == 0) {
          scales[octet] =
              mma_scales(stage + slot_.token_scales_at, block / 4, quarter, place_.first_token + 8 * octet + lane_ / 4);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          isa::warp_mma<kind_of(M), Weight, Token>(sums[octet][half], weights.codes[half][step],
                                                   octet == 0 ? uint2{codes.x, codes.y} : uint2{codes.z, codes.w},
                                                   weights.scales[half][block / 4], scales[octet], block % 4);
        }
      }
    }
  }

  __device__ __forceinline__ void add_scaled(const ChunkFragments& block, ptx::Shared stage, int quarter,
                                             ChunkFragments& sums) const {
    const auto scales = [&](ptx::Shared atom, int of, unsigned row, int apart) {
      return float2{bits_as<float>(load_scales(atom, of, row)), bits_as<float>(load_scales(atom, of, row + apart))};
    };
    const std::array weights{scales(stage + slot_.weight_scales_at, place_.quarter, lane_ / 4, 8),
                             scales(stage + slot_.weight_scales_at, place_.quarter, lane_ / 4 + 16, 8)};
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      const float2 tokens =
          scales(stage + slot_.token_scales_at, quarter, place_.first_token + 8 * octet + lane_ % 4 * 2, 1);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float4& part = block[octet][half];
        float4& sum = sums[octet][half];
        sum = {fmaf(part.x, weights[half].x * tokens.x, sum.x), fmaf(part.y, weights[half].x * tokens.y, sum.y),
               fmaf(part.z, weights[half].y * tokens.x, sum.z), fmaf(part.w, weights[half].y * tokens.y, sum.w)};
      }
    }
  }

  const Slot& slot_;
  WarpPlace place_;
  unsigned lane_;  ///< Opaque, or every loop's addresses would be held in registers all along.
  bool packed_weights_;
  bool packed_tokens_;
};

}  // namespace blockscale::cuda::sm120
