// One warp's sums over its stages of a tile. A lane reads its runs straight from global memory.
#pragma once

#include "cuda/common/decoders.cuh"
#include "cuda/common/ptx.cuh"
#include "cuda/narrow/mma.cuh"
#include "cuda/narrow/narrow.hpp"

namespace blockscale::cuda::narrow {

using plan::kOctet;
using plan::kStageK;
using plan::Scheme;

/// A lane has one run in each stage of every eighth weight row, and the same run of every eighth token.
/// Past the last row or token it repeats that one, whose sums are not stored.
template <Scheme S, bool Splits, int Octets>
class Stream {
  using Decoder = DecoderOf<S>;
  static constexpr bool kFp8Cores = plan::uses_fp8_cores(S);
  static constexpr int kBits = Decoder::kBits;
  static constexpr int kTokenBits = kFp8Cores ? 8 : 16;
  static constexpr int kRows = kTileRows / 8;

  /// With E4M3 weights, each stage is summed alone and then multiplied by its FP32 scales, if it has any.
  static constexpr bool kPromotes = S >= Scheme::e4m3_bf16;

 public:
  using Sums = std::array<std::array<mma::Sums, Octets>, kRows / 2>;

  Sums sums{};

  __device__ Stream(const GroupParams& group, int first_row)
      : a_(group.product.a), b_(group.product.b), decoder_(b_.kind), col_(static_cast<int>(threadIdx.x % 4) * kRun) {
    const int lane_row = static_cast<int>(threadIdx.x % 32 / 4);
    code_step_ = (b_.tiled ? Tiled::kRows : 1) * kStageK / 8 * kBits;
    scale_step_ = b_.kind == Kind::nvfp4 ? 8 : 4;
    if (b_.interleaved) scale_step_ *= Interleaved::kRows;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = min(first_row + lane_row + 8 * i, b_.rows - 1);
      codes_[i] = b_.code_at(row, col_);
      scales_[i] = b_.scale_at(row, col_);
    }
#pragma unroll
    for (int o = 0; o < Octets; ++o) {
      tokens_[o] = group.tokens + min(lane_row + kOctet * o, a_.rows - 1) * group.token_stride + col_ * kTokenBits / 8;
    }
  }

  /// Asks L2 for a stage's weights. That is safe even while the kernel before this one still writes them.
  __device__ __forceinline__ void prefetch(int stage, int mode) const {
    if (present(stage) <= 0) return;
    if (mode == 1 && col_ != 0) return;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      ptx::prefetch(codes_[i] + std::int64_t{stage} * code_step_);
      if (has_scales()) ptx::prefetch(scales_[i] + std::int64_t{stage} * scale_step_);
    }
  }

  template <class WhileWaiting>
  __device__ __forceinline__ void add(int stage, WhileWaiting while_waiting) {
    const Loaded loaded = load(stage);
    while_waiting();
    if constexpr (kPromotes) {
      Sums part{};
      multiply(loaded, part);
      promote(loaded, part);
    } else {
      multiply(loaded, sums);
    }
  }

  /// Whether a weight may have been decoded wrongly.
  [[nodiscard]] __device__ bool is_strained() const { return strain_ >= kTooLarge; }

 private:
  struct Loaded {
    std::array<Codes<kBits>, kRows> codes;
    std::array<std::uint32_t, kRows> scales;  ///< A run's bytes, or an FP32 scale.
    std::array<Codes<kTokenBits>, Octets> tokens;
    std::array<std::array<float, 2>, Octets> token_scales;  ///< Of the tokens whose sums the lane has.
  };

  [[nodiscard]] __device__ int present(int stage) const { return b_.cols - stage * kStageK - col_; }
  [[nodiscard]] __device__ bool has_scales() const { return !kPromotes || b_.scales != nullptr; }
  [[nodiscard]] __device__ bool has_fp32_scales() const { return kPromotes && b_.kind == Kind::fp8_block; }

  [[nodiscard]] __device__ __forceinline__ Loaded load(int stage) const {
    const int values = present(stage);
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      using Piece = std::conditional_t<kBits == 6, uint2, uint4>;
      loaded.codes[i] = load_run<kBits, Piece>(codes_[i] + std::int64_t{stage} * code_step_, values);
      const std::uint8_t* scale = scales_[i] + std::int64_t{stage} * scale_step_;
      loaded.scales[i] = Decoder::kBlank;
      if (has_fp32_scales()) {
        loaded.scales[i] = *reinterpret_cast<const std::uint32_t*>(scale);
      } else if (Decoder::kScaleBytes != 0 && has_scales() && values > 0) {
        loaded.scales[i] = Decoder::kScaleBytes == 2 ? *reinterpret_cast<const std::uint16_t*>(scale) : *scale;
      }
    }
#pragma unroll
    for (int o = 0; o < Octets; ++o) {
      loaded.tokens[o] =
          load_run<kTokenBits, uint4>(tokens_[o] + std::int64_t{stage} * (kStageK / 8 * kTokenBits), values);
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        loaded.token_scales[o][t] = 1.0F;
        if (!kFp8Cores || a_.kind != Kind::fp8_block) continue;
        const int row = a_.shared_scales ? 0 : min(kOctet * o + col_ / kRun * 2 + t, a_.rows - 1);
        loaded.token_scales[o][t] = reinterpret_cast<const float*>(a_.scales + row * a_.scale_stride)[stage];
      }
    }
    return loaded;
  }

  __device__ __forceinline__ void multiply(const Loaded& loaded, Sums& into)
    requires kFp8Cores
  {
#pragma unroll
    for (int w = 0; w < 8; w += 2) {
#pragma unroll
      for (int i = 0; i < kRows / 2 * Octets; ++i) {
        const auto& upper = loaded.codes[i / Octets * 2];
        const auto& lower = loaded.codes[i / Octets * 2 + 1];
        const auto& tokens = loaded.tokens[i % Octets];
        mma::e4m3(into[i / Octets][i % Octets], {upper[w], lower[w], upper[w + 1], lower[w + 1]},
                  {tokens[w], tokens[w + 1]});
      }
    }
  }

  __device__ __forceinline__ void multiply(const Loaded& loaded, Sums& into)
    requires(!kFp8Cores)
  {
    std::array<typename Decoder::Scale, kRows> scales;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const std::uint32_t bytes = has_fp32_scales() ? +Decoder::kBlank : loaded.scales[i];
      scales[i] = Decoder::scale(bytes);
      if constexpr (Decoder::kHasLimits) strain_ = max(strain_, Decoder::strain(loaded.codes[i], bytes));
    }
#pragma unroll
    for (int eighth = 0; eighth < 4; ++eighth) {
#pragma unroll
      for (int i = 0; i < kRows; i += 2) {
        const uint4 upper = decoder_.decode(loaded.codes[i], scales[i], eighth);
        const uint4 lower = decoder_.decode(loaded.codes[i + 1], scales[i + 1], eighth);
#pragma unroll
        for (int o = 0; o < Octets; ++o) {
          const uint4 tokens = reorder(eighth_of(loaded.tokens[o], eighth));
          multiply_eighth(into[i / 2][o], upper, lower, Splits ? bf16_part(tokens, 0) : tokens);
          if (Splits) multiply_eighth(into[i / 2][o], upper, lower, bf16_part(tokens, 1));
        }
      }
    }
  }

  __device__ __forceinline__ static void multiply_eighth(mma::Sums& into, uint4 upper, uint4 lower, uint4 tokens) {
    constexpr auto kInstruction = plan::uses_fp16(S) ? mma::f16 : mma::bf16;
    kInstruction(into, {upper.x, lower.x, upper.y, lower.y}, {tokens.x, tokens.y});
    kInstruction(into, {upper.z, lower.z, upper.w, lower.w}, {tokens.z, tokens.w});
  }

  __device__ __forceinline__ void promote(const Loaded& loaded, const Sums& part) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float scale = has_fp32_scales() ? bits_as<float>(loaded.scales[i]) : 1.0F;
#pragma unroll
      for (int t = 0; t < 2 * Octets; ++t) {
        const int at = i % 2 * 2 + t % 2;
        float& sum = sums[i / 2][t / 2][at];
        sum = fmaf(part[i / 2][t / 2][at], loaded.token_scales[t / 2][t % 2] * scale, sum);
      }
    }
  }

  const Matrix& a_;
  const Matrix& b_;
  Decoder decoder_;
  int col_;
  int code_step_;
  int scale_step_;
  std::array<const std::uint8_t*, kRows> codes_;
  std::array<const std::uint8_t*, kRows> scales_;
  std::array<const std::uint8_t*, Octets> tokens_;
  std::uint32_t strain_ = 0;
};

}  // namespace blockscale::cuda::narrow
