// Weights from shared memory to wgmma's register operand.
#pragma once

#include "cuda/common/decoders.cuh"
#include "cuda/sm90/sums.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/sm90/turn.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace blockscale::cuda::sm90 {

/// A stage of a thread's weights: what each of eight wgmma takes.
using Operands = std::array<uint4, kStageK / 16>;

template <Scheme S>
__device__ __forceinline__ std::uint64_t describe_tokens(ptx::Shared slot) {
  return plan::is_ordered(S) ? wgmma::swizzled_descriptor(slot)
                             : wgmma::descriptor(slot, plan::kMatrixBytes, kOctetBytes);
}

/// Starts to add a stage to the sums.
template <Scheme S, int Tokens>
__device__ __forceinline__ void multiply_stage(Sums<Tokens>& sums, const Operands& operands, std::uint64_t tokens,
                                               Turn turn) {
  constexpr bool kSliced = plan::is_ordered(S);
  constexpr bool kInTurn = Tokens >= Turn::kFewestTokens;
  turn.take(kInTurn);
  wgmma::fence();
#pragma unroll
  for (int step = 0; step < kStageK / 16; ++step) {
    const int place = kSliced ? step / 4 * Tokens * kSliceBytes + step % 4 * 32 : step * 2 * plan::kMatrixBytes;
    wgmma::multiply_add<plan::uses_fp16(S), Tokens, kSliced ? kOctet * kSliceBytes : kOctetBytes>(
        sums.data(), operands[step], wgmma::advance(tokens, place));
    turn.issued(step + 1, kStageK / 16, kInTurn);
  }
  wgmma::commit();
}

/// A thread's part of each of its two weight rows. That is one run, or for an ordered scheme every fourth pair of
/// codes, as wgmma has them. Either way the thread reads the scales of one run.
template <Scheme S>
class WeightRuns {
  using Decoder = DecoderOf<S>;
  static constexpr bool kOrdered = plan::is_ordered(S);

 public:
  __device__ WeightRuns(const Tile& tile, unsigned thread)
      : decoder_(tile.group.product.b.kind), zero_(tile.params.zero), own_bytes_(0x40 + thread % 4 * 0x11) {
    const unsigned run = thread % 4;
#pragma unroll
    for (unsigned i = 0; i < 2; ++i) {
      // The junk past the last row could look strained.
      const unsigned row = min(OwnedRows(thread).row(i), static_cast<unsigned>(tile.weights.count - 1));
      code_places_[i] = ptx::opaque(
          code_place<kRowBytes, swizzles_weights(S)>(slot_row(tile.gate(), row), kOrdered ? 0 : run * kRowBytes / 4));
      scale_places_[i] = ptx::opaque(kTileRows * kRowBytes + scale_place<4 * kScaleBytes>(row, run * kScaleBytes));
    }
    const Matrix& b = tile.group.product.b;
#pragma unroll
    for (int j = 0; j < kScaleBytes; ++j) {
      const int stages = (b.cols + kStageK - 1 - static_cast<int>(run) * kRun - j * kRun / 2) / kStageK;
      scale_ends_[j] = is_fp8(b.kind) ? 0 : min((stages << tile.params.splits) - tile.first_stage, tile.stages);
    }
  }

  __device__ __forceinline__ void read(ptx::Shared slot) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const ptx::Shared from = slot + code_places_[i];
      if constexpr (kOrdered) {
#pragma unroll
        for (int run = 0; run < 4; ++run) {
          const uint4 all = ptx::load_shared_16(slot + (code_places_[i] ^ run * 16));
          codes_[i][run] =
              __byte_perm(ptx::permute(all.x, all.y, own_bytes_), ptx::permute(all.z, all.w, own_bytes_), 0x5410);
        }
      } else if constexpr (kBits == 4) {
        codes_[i] = bits_as<Codes<4>>(ptx::load_shared_16(from));
      } else if constexpr (kBits == 6) {
        codes_[i] = bits_as<Codes<6>>(
            std::array{ptx::load_shared_8(from), ptx::load_shared_8(from + 8), ptx::load_shared_8(from + 16)});
      } else {
        codes_[i] = bits_as<Codes<8>>(std::array{ptx::load_shared_16(from), ptx::load_shared_16(from ^ 16)});
      }
      if constexpr (kScaleBytes != 0) bytes_[i] = ptx::load_shared<kScaleBytes>(slot + scale_places_[i]);
    }
  }

  /// Gives the slot back. An arrival does not wait for the warp's reads, which TMA could so overtake. This one's
  /// address seems to depend on a word of each.
  __device__ __forceinline__ void release(const Ring& ring) const {
    constexpr int kWordsARead = kOrdered ? 1 : kBits == 6 ? 2 : 4;
    std::uint32_t all = bytes_[0] | bytes_[1];
#pragma unroll
    for (int i = 0; i < kBits; i += kWordsARead) all |= codes_[0][i] | codes_[1][i];
    WarpBarriers::arrive(ring.released() + (all & zero_));
  }

  /// Past the end of K, codes are zeros, but scales are junk that may be NaN.
  __device__ __forceinline__ void take_scales(int stage) {
    std::uint32_t mask = 0;
    std::uint32_t largest = 0;
#pragma unroll
    for (int j = 0; j < kScaleBytes; ++j) mask = stage < scale_ends_[j] ? (0x100U << 8 * j) - 1 : mask;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const std::uint32_t bytes = (bytes_[i] & mask) | (Decoder::kBlank & ~mask);
      scales_[i] = Decoder::scale(bytes);
      if constexpr (Decoder::kHasLimits) strain_ = max(strain_, Decoder::strain(codes_[i], bytes));
      largest = max(largest, bytes);
    }
    if constexpr (Placing<Decoder>) folds_ = __all_sync(~0U, largest <= kFoldable) != 0;
  }

  /// Eight codes of each row are the operands of two wgmma.
  [[nodiscard]] __device__ __forceinline__ Operands decode() const {
    Operands operands;
#pragma unroll
    for (int eighth = 0; eighth < 4; ++eighth) {
      const uint4 upper = decode(0, eighth);
      const uint4 lower = decode(1, eighth);
      operands[2 * eighth] = {upper.x, lower.x, upper.y, lower.y};
      operands[2 * eighth + 1] = {upper.z, lower.z, upper.w, lower.w};
    }
    wgmma::pin(operands);
    return operands;
  }

  /// Applies the scales that `decode` has left out. It branches, so what can overlap with decoding comes before it.
  __device__ __forceinline__ void complete(Operands& operands) const {
    if constexpr (Placing<Decoder>) {
      if (folds_) return;
#pragma unroll
      for (int step = 0; step < kStageK / 16; ++step) {
        const uint4 upper = times(operands[step], of_eighth(scales_[0], step / 2));
        const uint4 lower = times(operands[step], of_eighth(scales_[1], step / 2));
        operands[step] = {upper.x, lower.y, upper.z, lower.w};
      }
      wgmma::pin(operands);
    }
  }

  /// At least kTooLarge if a weight may have been decoded wrongly.
  [[nodiscard]] __device__ std::uint32_t strain() const { return strain_; }

 private:
  static constexpr int kBits = Decoder::kBits;
  static constexpr int kRowBytes = kStageK * kBits / 8;
  static constexpr int kScaleBytes = Decoder::kScaleBytes;

  /// From the lane that has read it.
  [[nodiscard]] __device__ static Decoder::Scale of_eighth(Decoder::Scale own, int eighth) {
    if constexpr (kOrdered) return __shfl_sync(~0U, own, eighth, 4);
    return own;
  }

  /// Scales that do not fold are left out.
  [[nodiscard]] __device__ __forceinline__ uint4 decode(int row, int eighth) const {
    if constexpr (Placing<Decoder>) {
      const auto factor = __hmul2(folds_ ? scales_[row] : bf16_power(0), decoder_.unplace());
      if constexpr (kOrdered) {
        return times(Decoder::place_bytes(codes_[row][eighth]), of_eighth(factor, eighth));
      } else {
        return times(decoder_.place(codes_[row], eighth), factor);
      }
    } else if constexpr (kOrdered) {
      return Decoder::decode_bytes(codes_[row][eighth], of_eighth(scales_[row], eighth));
    } else {
      return decoder_.decode(codes_[row], scales_[row], eighth);
    }
  }

  Decoder decoder_;
  const std::uint8_t& zero_;
  unsigned own_bytes_;  ///< Selects the thread's byte from each of two words.
  bool folds_ = false;
  std::array<unsigned, 2> code_places_;
  std::array<unsigned, 2> scale_places_;
  std::array<int, 2> scale_ends_{};  ///< For each scale of a run: how many of the tile's stages have it.
  std::array<Codes<kBits>, 2> codes_;
  std::array<std::uint32_t, 2> bytes_{};
  std::array<typename Decoder::Scale, 2> scales_;
  std::uint32_t strain_ = 0;
};

}  // namespace blockscale::cuda::sm90
