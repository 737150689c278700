// One warp's sums over its stages of a tile. A lane reads its weights straight from global memory.
#pragma once

#include "cuda/sm80/mma.cuh"
#include "cuda/sm80/tokens.cuh"

namespace blockscale::cuda::sm80 {

using plan::kOctet;
using plan::kStageK;
using plan::Scheme;

/// What a kernel finds in its slots of tokens.
enum class TokenType : std::uint8_t {
  as_multiplied,
  split,  ///< FP16, to be multiplied as two BF16 parts.
  fp8,    ///< To be widened, even beside FP8 weights: only wgmma has tensor cores for that, and Ampere has none.
};

/// A lane has one run in each stage of every eighth weight row, and the same run of every eighth token.
/// Past the last row it repeats that one, whose sums are not stored.
template <Scheme S, TokenType Type, int Octets>
class Stream {
  using Decoder = DecoderOf<S>;
  static constexpr bool kFp16 = plan::uses_fp16(S) || plan::is_fp8_pair(S);
  static constexpr bool kSplits = Type == TokenType::split;
  static constexpr int kBits = Decoder::kBits;
  static constexpr int kRows = kTileRows / 8;

  static constexpr bool kTiled = Octets * kOctet == kTiledTokens;

  /// Whether weights are put in the order of K, or else tokens in the decoders'. It is whichever costs less.
  static constexpr bool kInOrder = Orderly<Decoder> || Octets > kRows;

  /// With E4M3 weights, each stage is summed alone and then multiplied by its FP32 scales, if it has any.
  static constexpr bool kPromotes = S >= Scheme::e4m3_bf16;

 public:
  using Sums = std::array<std::array<mma::Sums, Octets>, kRows / 2>;

  Sums sums{};

  __device__ Stream(const Params& params, const Work& work, int first_row)
      : a_(work.group.product.a),
        b_(work.group.product.b),
        token_rows_(work.tokens),
        token_scales_(part_of(a_, params.experts.a, work.expert).scales),
        zero_(params.zero),
        aligned_(!kTiled || work.group.aligned_weights),
        decoder_(b_.kind) {
    const auto lane = static_cast<int>(threadIdx.x % 32);
    // Past the end of K the tokens are zeros, so there a lane may read any weights of the same row.
    const unsigned col = lane % 4 * kRun < b_.cols ? lane % 4 * kRun : 0;
    last_stage_ = (b_.cols - 1 - col) / kStageK;
    ends_whole_ = last_stage_ * kStageK + col + kRun <= static_cast<unsigned>(b_.cols);
    code_step_ = (b_.tiled ? Tiled::kRows : 1) * kStageK / 8 * kBits;
    scale_step_ = (b_.interleaved ? Interleaved::kRows : 1) * (b_.kind == Kind::nvfp4 ? 8 : 4);
    const unsigned block = has_fp32_scales() ? 0 : col / kRun * Decoder::kScaleBytes;
    // Each lane finds one row, and passes it on.
    const Matrix own = part_of(b_, params.experts.b, work.expert);
    const unsigned row = work.group.product.epilogue.gate.row_of_b(min(first_row + lane, b_.rows - 1));
    const auto from_lane = [](const std::uint8_t* start, int index, unsigned offset) {
      const auto address = __shfl_sync(~0U, reinterpret_cast<std::uintptr_t>(start), index);
      return ptx::opaque(bits_as<const std::uint8_t*>(address + offset));
    };
    const std::array starts{own.code_at(row, 0), own.scale_at(row, 0)};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      codes_[i] = from_lane(starts[0], lane / 4 + 8 * i, col * kBits / 8);
      scales_[i] = from_lane(starts[1], lane / 4 + 8 * i, b_.interleaved ? Interleaved::offset(0U, block, 8U) : block);
    }
  }

  /// Asks L2 for a stage's weights. That is safe even while the kernel before this one still writes them.
  __device__ __forceinline__ void prefetch(unsigned stage) const {
    const unsigned own = min(stage, last_stage_);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      ptx::prefetch(ptx::advanced(codes_[i], own, code_step_));
      if (has_scales()) ptx::prefetch(ptx::advanced(scales_[i], own, scale_step_));
    }
  }

  /// While a stage is multiplied, the next one is on its way. The tokens are TokenSlots, or are used like those.
  /// Near the end it lets the next kernel start, whose first requests so come as memory falls idle.
  template <class Tokens>
  __device__ __forceinline__ void run(int first, int end, int step, Tokens tokens) {
    if (first >= end) return;
    tokens.fetch(first);
    TokenScales token_scales = load_token_scales(first);
    std::array<Batch, 2> batches;
#pragma unroll
    for (int i = 0; i < kBatches; ++i) batches[i] = load(first, i * kBatch);
    int next = first;
    const auto begin_stage = [&]() BLOCKSCALE_INLINE_LAMBDA {
      next += step;
      tokens.advance();
      if (next + kLead * step > end) ptx::allow_next_kernel();
      const TokenScales current = token_scales;
      if (next < end) {
        tokens.fetch(next);
        token_scales = load_token_scales(next);
      }
      tokens.prepare();
      return current;
    };
    const auto add_whole = [&](const Batch current, Batch& following) BLOCKSCALE_INLINE_LAMBDA {
      const TokenScales scales = begin_stage();
      // All loads share one scoreboard, so the wait for the current ones must come before the next are made.
      if (next + static_cast<int>(current.codes[0][0] & zero_) < end) following = load(next, 0);
      add(current, tokens, scales, 0);
    };
#pragma unroll 1
    do {
      if constexpr (kBatches == 2) {
        const TokenScales scales = begin_stage();
#pragma unroll
        for (int i = 0; i < kBatches; ++i) {
          add(batches[i], tokens, scales, i * kBatch);
          if (next < end) batches[i] = load(next, i * kBatch);
          if (kKeepsBatchesApart) __syncwarp();
        }
      } else if constexpr (kTiled || Tokens::kDecoded) {  // their code would outgrow the cache if it were there twice
        add_whole(batches[0], batches[0]);
      } else {  // taking turns spares the copy
        add_whole(batches[0], batches[1]);
        if (next >= end) return;
        add_whole(batches[1], batches[0]);
      }
    } while (next < end);
  }

  /// Whether a weight may have been decoded wrongly.
  [[nodiscard]] __device__ bool is_strained() const { return strain_ >= kTooLarge; }

 private:
  static constexpr int kLead = plan::is_fp8_pair(S) ? 1 : 2;  ///< The stages that are then left.

  /// The registers hold two stages of narrow codes. Of bytes they hold one, whose halves are loaded in turn.
  static constexpr int kBatches = kBits == 8 ? 2 : 1;
  static constexpr int kBatch = kRows / kBatches;

  /// Or ptxas mingles their instructions, and registers spill.
  static constexpr bool kKeepsBatchesApart = kBatches > 1 && Octets == 2 && Decoder::kHasLimits;

  struct Batch {
    std::array<Codes<kBits>, kBatch> codes;
    std::array<std::uint32_t, kBatch> scales;  ///< A run's bytes, or an FP32 scale.
  };

  using BatchSums = std::array<std::array<mma::Sums, Octets>, kBatch / 2>;
  using TokenScales = std::array<float, std::size_t{2} * Octets>;  ///< Of the tokens whose sums the lane has.

  [[nodiscard]] __device__ bool has_scales() const { return !kPromotes || b_.scales != nullptr; }
  [[nodiscard]] __device__ bool has_fp32_scales() const { return kPromotes && b_.kind == Kind::fp8_block; }

  [[nodiscard]] __device__ __forceinline__ Batch load(unsigned stage, int first) const {
    return aligned_ ? load<true>(stage, first) : load<false>(stage, first);
  }

  /// A run that is not whole has its first half twice.
  template <bool Aligned>
  __device__ __forceinline__ static Codes<kBits> load_codes(const std::uint8_t* from, bool whole) {
    using Piece = std::conditional_t<!Aligned, Codes<kBits / 2>, std::conditional_t<kBits == 6, uint2, uint4>>;
    std::array<Piece, sizeof(Codes<kBits>) / sizeof(Piece)> pieces;
    const unsigned step = kBits == 6 || whole ? sizeof(Piece) : 0;
#pragma unroll
    for (unsigned j = 0; j < pieces.size(); ++j) {
      if constexpr (Aligned) {
        ptx::load_widely(pieces[j], from + j * step);
      } else {
        pieces[j] = load_item<Piece>(from + j * step);
      }
    }
    return bits_as<Codes<kBits>>(pieces);
  }

  template <bool Aligned>
  [[nodiscard]] __device__ __forceinline__ Batch load(unsigned stage, int first) const {
    const unsigned own = min(stage, last_stage_);
    const bool whole = stage < last_stage_ || ends_whole_;
    Batch loaded;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      loaded.codes[i] = load_codes<Aligned>(ptx::advanced(codes_[first + i], own, code_step_), whole);
      loaded.scales[i] = Decoder::kBlank;
    }
    const auto load_scales = [&](unsigned of_stage, auto read) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        loaded.scales[i] = read(ptx::advanced(scales_[first + i], of_stage, scale_step_));
    };
    if (has_fp32_scales()) {  // it multiplies the sums of all four lanes, so it must be the stage's own
      load_scales(stage, [](const std::uint8_t* from) { return *reinterpret_cast<const std::uint32_t*>(from); });
    } else if (Decoder::kScaleBytes == 2 && Aligned) {
      load_scales(own, [](const std::uint8_t* from) { return *reinterpret_cast<const std::uint16_t*>(from); });
    } else if (Decoder::kScaleBytes == 2) {
      load_scales(own, [whole](const std::uint8_t* from) { return from[0] | from[whole ? 1 : 0] << 8; });
    } else if (Decoder::kScaleBytes == 1 && has_scales()) {
      load_scales(own, [](const std::uint8_t* from) { return *from; });
    }
    return loaded;
  }

  [[nodiscard]] __device__ __forceinline__ TokenScales load_token_scales(int stage) const {
    TokenScales scales;
    scales.fill(1.0F);
    const bool exist = plan::is_fp8_pair(S) && a_.kind == Kind::fp8_block;
#pragma unroll
    for (int t = 0; t < 2 * Octets && exist; ++t) {
      const int row = token_rows_.first +
                      min(t / 2 * kOctet + static_cast<int>(threadIdx.x % 4) * 2 + t % 2, token_rows_.count - 1);
      scales[t] =
          reinterpret_cast<const float*>(token_scales_ + (row >> (a_.shared_scales ? 7 : 0)) * a_.scale_stride)[stage];
    }
    return scales;
  }

  template <class Tokens>
  __device__ __forceinline__ void add(const Batch& loaded, const Tokens& tokens, const TokenScales& token_scales,
                                      int first) {
    if constexpr (kPromotes) {
      BatchSums part{};
      multiply(loaded, tokens, part.data());
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float scale = has_fp32_scales() ? bits_as<float>(loaded.scales[i]) : 1.0F;
#pragma unroll
        for (int t = 0; t < 2 * Octets; ++t) {
          const int at = i % 2 * 2 + t % 2;
          float& sum = sums[(first + i) / 2][t / 2][at];
          sum = fmaf(part[i / 2][t / 2][at], token_scales[t] * scale, sum);
        }
      }
    } else if constexpr (Placing<Decoder>) {
      std::uint32_t largest = 0;
      for (const std::uint32_t byte : loaded.scales) largest = max(largest, byte);
      const bool folds = __all_sync(~0U, largest <= kFoldable) != 0;
      folds ? multiply<true>(loaded, tokens, &sums[first / 2]) : multiply(loaded, tokens, &sums[first / 2]);
    } else {
      multiply(loaded, tokens, &sums[first / 2]);
    }
  }

  /// An eighth of the lane's run of an octet of tokens, in the order of `decode`.
  template <class Tokens>
  __device__ __forceinline__ static uint4 read_tokens(const Tokens& tokens, int octet, int eighth) {
    if constexpr (Type == TokenType::fp8) {
      using Widening = std::conditional_t<kFp16, E4m3ToF16, E4m3ToBf16>;
      const uint4 half = tokens.read(octet, eighth / 2);
      const Codes<8> codes{half.x, half.y, half.z, half.w};
      if constexpr (kInOrder) return Widening::decode_in_order(codes, Widening::scale(Widening::kBlank), eighth % 2);
      return Widening::widen(codes, eighth % 2);
    } else {
      return Tokens::kDecoded || kInOrder ? tokens.read(octet, eighth) : reorder(tokens.read(octet, eighth));
    }
  }

  /// With `Folds` a decoder's two factors are one, which gives the same values.
  template <bool Folds>
  [[nodiscard]] __device__ __forceinline__ uint4 decode(const Codes<kBits>& codes, const Decoder::Scale& scale,
                                                        int eighth) const {
    if constexpr (Orderly<Decoder>) return Decoder::decode_in_order(codes, scale, eighth);
    uint4 values;
    if constexpr (Folds) {
      values = times(decoder_.place(codes, eighth), __hmul2(scale, decoder_.unplace()));
    } else {
      values = decoder_.decode(codes, scale, eighth);
    }
    return kInOrder ? reorder(values) : values;
  }

  template <bool Folds = false, class Tokens>
  __device__ __forceinline__ void multiply(const Batch& loaded, const Tokens& source,
                                           std::array<mma::Sums, Octets>* into) {
    std::array<typename Decoder::Scale, kBatch> scales;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const std::uint32_t bytes = has_fp32_scales() ? +Decoder::kBlank : loaded.scales[i];
      scales[i] = Decoder::scale(bytes);
      if constexpr (Decoder::kHasLimits) strain_ = max(strain_, Decoder::strain(loaded.codes[i], bytes));
    }
#pragma unroll
    for (int eighth = 0; eighth < 4; ++eighth) {
      std::array<uint4, Octets> tokens;
#pragma unroll
      for (int o = 0; o < Octets; ++o) tokens[o] = read_tokens(source, o, eighth);
#pragma unroll
      for (int i = 0; i < kBatch; i += 2) {
        const uint4 upper = decode<Folds>(loaded.codes[i], scales[i], eighth);
        const uint4 lower = decode<Folds>(loaded.codes[i + 1], scales[i + 1], eighth);
#pragma unroll
        for (int o = 0; o < Octets; ++o) {
          multiply_eighth(into[i / 2][o], upper, lower, kSplits ? bf16_part(tokens[o], 0) : tokens[o]);
          if (kSplits) multiply_eighth(into[i / 2][o], upper, lower, bf16_part(tokens[o], 1));
        }
      }
    }
  }

  __device__ __forceinline__ static void multiply_eighth(mma::Sums& into, uint4 upper, uint4 lower, uint4 tokens) {
    constexpr auto kInstruction = kFp16 ? mma::f16 : mma::bf16;
    kInstruction(into, {upper.x, lower.x, upper.y, lower.y}, {tokens.x, tokens.y});
    kInstruction(into, {upper.z, lower.z, upper.w, lower.w}, {tokens.z, tokens.w});
  }

  const Matrix& a_;
  const Matrix& b_;
  Rows token_rows_;
  const std::uint8_t* token_scales_;
  const std::uint32_t& zero_;
  bool aligned_;
  Decoder decoder_;
  unsigned last_stage_;  ///< That has the lane's run.
  bool ends_whole_;      ///< Or else only the first half of it.
  unsigned code_step_;
  unsigned scale_step_;
  std::array<const std::uint8_t*, kRows> codes_;
  std::array<const std::uint8_t*, kRows> scales_;
  std::uint32_t strain_ = 0;
};

}  // namespace blockscale::cuda::sm80
