// A warp's own two slots of tokens in shared memory, each one stage deep.
#pragma once

#include "cuda/narrow/rounding.cuh"
#include "cuda/narrow/work.cuh"

namespace blockscale::cuda::narrow {

/// Lanes copy adjacent pieces of 16 bytes, and each reads the pieces of its own run. Pieces are permuted within a row
/// so that neither meets a conflict of banks. Rows past the last token hold junk, whose sums are not stored.
template <int Bits, int Octets>
class TokenSlots {
 public:
  __device__ TokenSlots(const Params& params, const Work& work, int warp, ptx::Shared shared)
      : stride_(work.group.token_stride), start_(shared + 2 * warp * kSlotBytes) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned row = lane / kPieces;
    from_ =
        work.group.tokens + work.expert * params.token_step + (work.tokens.first + row) * stride_ + lane % kPieces * 16;
    from_ = ptx::opaque(from_);
    rows_left_ = work.tokens.count - static_cast<int>(row);
    cols_left_ = work.group.product.a.cols - own_col();
    write_place_ = place(row, lane % kPieces);
    read_place_ = place(lane / 4, lane % 4 * kRunPieces);
  }

  /// Starts to fill the slot that is not being read. Past the end of K it writes zeros.
  __device__ __forceinline__ void fetch(int stage) const { fetch(stage, from_ + std::int64_t{stage} * kRowBytes); }

  /// The same for 16-bit tokens that may lie in spans.
  __device__ __forceinline__ void fetch(int stage, const Input& input) const {
    fetch(stage, from_ + (input.offset(stage * plan::kStageK + own_col()) - own_col()) * 2);
  }

  /// Waits for the slot that is being filled, and makes it the one to read.
  __device__ __forceinline__ void advance() {
    ptx::wait_for_copies();
    __syncwarp();
    slot_ ^= kSlotBytes;
  }

  /// Rounds the slot to be read to MXFP8, as BF16. Returns a bit for each token of which it cannot round its part.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t quantize(const QuantizingInput& how, const Matrix& a,
                                                                  int stage) const {
    constexpr int kRuns = plan::kStageK / kRunLength;
    const unsigned run = threadIdx.x % kRuns;
    const int col = stage * plan::kStageK + static_cast<int>(run) * kRunLength;
    const bool widens = col < a.cols && (a.kind == Kind::float16 || how.input.rotated_index(col) >= 0);
    std::uint32_t unfit = 0;
#pragma unroll 1
    for (int first = 0; first < a.rows; first += 32 / kRuns) {
      const int row = first + static_cast<int>(threadIdx.x % 32 / kRuns);
      // Half the lanes take their two pieces in swapped order where they may, which avoids a conflict of banks.
      const ptx::Shared at = start_ + slot_ + place(row, 2 * run + (widens ? 0 : run / 4));
      auto pairs = bits_as<RunPairs>(std::array{ptx::load_shared_16(at), ptx::load_shared_16(at ^ 16)});
      if (widens && row < a.rows) {
        const auto bits = bits_as<RunBits<Float16>>(pairs);
        const RunValues values = a.kind == Kind::float16 ? widen_run<Float16>(bits) : widen_run<BFloat16>(bits);
        pairs = round_to_odd(how.input.rotate(values, row, col));
      }
      if (!round_to_mxfp8(pairs, how.rule) && row < a.rows) unfit |= 1U << row;
      const auto pieces = bits_as<std::array<uint4, 2>>(pairs);
      ptx::store_shared_16(at, pieces[0]);
      ptx::store_shared_16(at ^ 16, pieces[1]);
    }
    __syncwarp();
    return unfit;
  }

  /// A piece of the lane's run.
  [[nodiscard]] __device__ uint4 read(int octet, int piece) const {
    return ptx::load_shared_16(start_ + slot_ + (read_place_ ^ piece * 16) + octet * plan::kOctet * kRowBytes);
  }

 private:
  static constexpr int kRows = Octets * plan::kOctet;
  static constexpr int kRowBytes = plan::kStageK * Bits / 8;
  static constexpr int kSlotBytes = kRows * kRowBytes;
  static constexpr int kPieces = kRowBytes / 16;
  static constexpr int kRunPieces = kPieces / 4;
  static constexpr int kStep = 32 / kPieces;

  __device__ static int own_col() { return static_cast<int>(threadIdx.x % kPieces) * (plan::kStageK / kPieces); }

  __device__ __forceinline__ void fetch(int stage, const std::uint8_t* from) const {
    const ptx::Shared to = start_ + (slot_ ^ kSlotBytes) + write_place_;
    if (stage * plan::kStageK < cols_left_) {
#pragma unroll
      for (int row = 0; row < kRows; row += kStep, from += kStep * stride_) {
        if (row < rows_left_) ptx::copy_async_16(to + row * kRowBytes, from);
      }
    } else {
#pragma unroll 1
      for (int row = 0; row < kRows; row += kStep) ptx::store_shared_16(to + row * kRowBytes, {});
    }
    __syncwarp();
  }

  __device__ static unsigned place(unsigned row, unsigned piece) {
    return row * kRowBytes + (piece ^ row % 2 ^ piece / 8 * 2) * 16;
  }

  const std::uint8_t* from_;
  std::int64_t stride_;
  int rows_left_;
  int cols_left_;
  ptx::Shared start_;
  unsigned slot_ = 0;
  unsigned write_place_;
  unsigned read_place_;
};

}  // namespace blockscale::cuda::narrow
