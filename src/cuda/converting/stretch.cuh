// Brings a stretch of the tokens into shared memory. Its instructions delay the first sums, so they are few.
#pragma once

#include "cuda/common/rounding.cuh"
#include "cuda/common/token_decoders.cuh"
#include "cuda/converting/held.cuh"

namespace blockscale::cuda::sm80 {

/// Four lanes copy a line as it is stored, and then each converts one run of it in place. A thread's lines are all of
/// one token.
template <bool Fp16>
class Stretch {
 public:
  /// `begin` is the cluster's first stage.
  __device__ Stretch(const Params& params, const Work& work, int begin, ptx::Shared shared)
      : params_(params),
        a_(work.group.product.a),
        quarter_(ptx::opaque(threadIdx.x) % 4),
        row_(min(token_of(work), work.tokens.count - 1)),
        scales_(a_, row_, static_cast<int>(quarter_) * kRun) {
    const unsigned line = ptx::opaque(threadIdx.x) / 4;
    const int shift = line_shift(work);
    const int token = token_of(work);
    token_bit_ = token < work.tokens.count ? 1U << token : 0;
    first_ = begin + static_cast<int>((line >> shift << params.cluster_shift) + ptx::block_in_cluster());
    step_ = kLines >> shift << params.cluster_shift;
    end_ = min(begin + kHeldRuns * step_, plan::stage_count(a_.cols));
    start_ = shared + line * kLineBytes + token_place<kLineBytes>(token % 2, 0) % kLineBytes;
    codes_ = ptx::opaque(a_.codes + row_ * a_.code_stride);
  }

  /// The stage that follows the cluster's.
  [[nodiscard]] __device__ int end() const { return end_; }

  /// Starts the copies. Past the end of K it writes zeros.
  __device__ __forceinline__ void copy() {
    const unsigned pieces = token_bit_ == 0 ? 0 : static_cast<unsigned>(a_.cols) / 16 * a_.bits / 8;
    ptx::Shared line = start_;
#pragma unroll 1
    for (int stage = first_; stage < end_; stage += step_, line += kLines * kLineBytes) {
#pragma unroll
      for (unsigned i = 0; i < 4; ++i) {
        const unsigned piece = quarter_ + 4 * i;
        const unsigned index = stage * a_.bits + piece;
        const std::uint8_t* const from = codes_ + 2 * params_.quantizing.input.offset(index < pieces ? 8 * index : 0);
        if (piece < a_.bits) ptx::copy_async_16(place(line, piece), from, index < pieces);
      }
    }
    next_scales_ = load_scales(first_);
    ptx::commit_copies();
  }

  /// Converts what the warp has copied. Returns a bit for the thread's token if BF16 may not hold its values.
  __device__ __forceinline__ std::uint32_t convert() {
    if (!Fp16 && params_.quantizes) prefetch_angles(params_.quantizing.input, row_, quarter_);
    ptx::wait_for_copies();
    bool fit = true;
    ptx::Shared line = start_;
#pragma unroll 1
    for (int stage = first_; __any_sync(~0U, stage < end_) != 0; stage += step_, line += kLines * kLineBytes) {
      __syncwarp();
      const ConvertedRun run = !Fp16 && params_.quantizes ? quantize_values(line, stage) : convert_codes(line, stage);
      fit &= run.fits || stage >= end_;
      __syncwarp();
#pragma unroll
      for (unsigned i = 0; i < 4; ++i) ptx::store_shared_16(place(line, quarter_ * 4 + i), run.eighths[i]);
    }
    return fit ? 0 : token_bit_;
  }

 private:
  static constexpr int kLines = kMostLines / kHeldRuns;  ///< That a block converts at once.

  __device__ static int token_of(const Work& work) {
    return static_cast<int>(threadIdx.x / 4) & ((1 << line_shift(work)) - 1);
  }

  /// `line` is the place of its first piece.
  [[nodiscard]] __device__ static ptx::Shared place(ptx::Shared line, unsigned piece) {
    return line ^ token_place<kLineBytes>(0, piece);
  }

  [[nodiscard]] __device__ int col_of(int stage) const { return stage * plan::kStageK + quarter_ * kRun; }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t load_scales(int stage) const {
    return scales_.load(stage, stage < end_ && col_of(stage) < a_.cols, a_.kind == Kind::nvfp4);
  }

  /// The thread's run of a line, as it was stored.
  template <int Bits>
  [[nodiscard]] __device__ __forceinline__ Codes<Bits> read_run(ptx::Shared line) const {
    std::array<std::conditional_t<Bits == 6, uint2, uint4>, Bits == 6 ? 3 : Bits / 4> pieces;
#pragma unroll
    for (unsigned i = 0; i < pieces.size(); ++i) {
      const unsigned index = quarter_ * pieces.size() + i;
      if constexpr (Bits == 6) {
        pieces[i] = ptx::load_shared_8(place(line, index / 2) + index % 2 * 8);
      } else {
        pieces[i] = ptx::load_shared_16(place(line, index));
      }
    }
    return bits_as<Codes<Bits>>(pieces);
  }

  __device__ __forceinline__ ConvertedRun convert_codes(ptx::Shared line, int stage) {
    const std::uint32_t bytes = next_scales_;
    next_scales_ = load_scales(stage + step_);
    ConvertedRun run;
    const auto decode = [&]<class Decoder>(const Decoder& decoder) BLOCKSCALE_INLINE_LAMBDA {
      run = ConvertedRun::of(decoder, read_run<Decoder::kBits>(line), bytes);
    };
    Fp16 ? decode(Nvfp4ToF16(a_.kind)) : with_token_decoder(a_, false, decode);  // fp8 would be widened instead
    return run;
  }

  [[nodiscard]] __device__ __forceinline__ ConvertedRun quantize_values(ptx::Shared line, int stage) const {
    Codes<16> values = read_run<16>(line);
    const bool fits = quantize_run(values, params_.quantizing, a_, row_, col_of(stage));
    return ConvertedRun::of(values, fits);
  }

  const Params& params_;
  const Matrix& a_;
  unsigned quarter_;
  int row_;
  RunScales scales_;
  std::uint32_t token_bit_;  ///< Or 0 if the lines are past the last token's.
  int first_;
  int step_;
  int end_;
  ptx::Shared start_;
  const std::uint8_t* codes_;
  std::uint32_t next_scales_ = 0;
};

}  // namespace blockscale::cuda::sm80
