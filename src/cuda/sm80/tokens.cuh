// Two slots of tokens in shared memory, each one stage deep: a warp's own, or in the tiled form a block's.
#pragma once

#include "cuda/common/decoders.cuh"
#include "cuda/sm80/work.cuh"

namespace blockscale::cuda::sm80 {

/// Lanes copy adjacent pieces of 16 bytes, and each reads the pieces of its own run. Pieces are permuted within a row
/// so that neither meets a conflict of banks.
template <int RowBytes>
__device__ constexpr unsigned token_place(unsigned row, unsigned piece) {
  return row * RowBytes + (piece ^ row % 2 ^ piece / 8 * 2) * 16;
}

/// Rows past the last token hold junk, whose sums are not stored.
template <int Bits, int Octets>
class TokenSlots {
 public:
  static constexpr bool kDecoded = false;  ///< Whether it gives 16-bit values in the decoders' order.

  __device__ TokenSlots(const Work& work, int warp, ptx::Shared shared)
      : stride_(work.group.token_stride),
        start_(shared + (kShared ? 0 : 2 * warp * kSlotBytes)),
        aligned_(!kShared || Bits == 16 || work.group.aligned_tokens) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned row = threadIdx.x % kThreads / kPieces;
    from_ = ptx::opaque(work.values + row * stride_ + lane % kPieces * 16);
    rows_left_ = work.tokens.count - static_cast<int>(row);
    cols_left_ = work.group.product.a.cols - static_cast<int>(lane % kPieces) * (plan::kStageK / kPieces);
    write_place_ = token_place<kRowBytes>(row, lane % kPieces);
    read_place_ = __shfl_sync(~0U, token_place<kRowBytes>(lane / 4, lane % 4 * kRunPieces),
                              static_cast<int>(lane));  // or it is found anew in each stage
  }

  /// Starts to fill the slot that is not being read. Past the end of K it writes zeros.
  __device__ __forceinline__ void fetch(int stage) const {
    const std::uint8_t* from = from_ + std::int64_t{stage} * kRowBytes;
    const ptx::Shared to = start_ + (slot_ ^ kSlotBytes) + write_place_;
    if (stage * plan::kStageK < cols_left_) {
#pragma unroll
      for (int row = 0; row < kRows; row += kStep, from += kStep * stride_) {
        if (row >= rows_left_) continue;
        aligned_ ? ptx::copy_async_16(to + row * kRowBytes, from)
                 : ptx::store_shared_16(to + row * kRowBytes, load_item<uint4>(from));
      }
    } else {
#pragma unroll 1
      for (int row = 0; row < kRows; row += kStep) ptx::store_shared_16(to + row * kRowBytes, {});
    }
    __syncwarp();
    ptx::commit_copies();  // any later, and waiting for them would be waiting for later loads too
  }

  /// Waits for the slot that is being filled, and makes it the one to read.
  __device__ __forceinline__ void advance() {
    ptx::wait_for_copies();
    kShared ? __syncthreads() : __syncwarp();
    slot_ ^= kSlotBytes;
  }

  /// Comes between the next fetch and the first read.
  __device__ static void prepare() {}

  /// A piece of the lane's run.
  [[nodiscard]] __device__ uint4 read(int octet, int piece) const { return ptx::load_shared_16(place(octet, piece)); }

  [[nodiscard]] __device__ ptx::Shared place(int octet, int piece) const {
    return start_ + slot_ + (read_place_ ^ piece * 16) + octet * plan::kOctet * kRowBytes;
  }

 private:
  static constexpr int kRows = Octets * plan::kOctet;
  static constexpr bool kShared = kRows == kTiledTokens;
  static constexpr int kThreads = kShared ? 32 * kTiledWarps : 32;
  static constexpr int kRowBytes = plan::kStageK * Bits / 8;
  static constexpr int kSlotBytes = kRows * kRowBytes;
  static constexpr int kPieces = kRowBytes / 16;
  static constexpr int kRunPieces = kPieces / 4;
  static constexpr int kStep = kThreads / kPieces;

  const std::uint8_t* from_;
  std::int64_t stride_;
  int rows_left_;
  int cols_left_;
  ptx::Shared start_;
  bool aligned_;
  unsigned slot_ = 0;
  unsigned write_place_;
  unsigned read_place_;
};

}  // namespace blockscale::cuda::sm80
