// The main loop for an FP8 pair. Its tensor cores keep few bits of a sum, so each stage is summed alone and then added,
// times its block scales, into FP32.
#pragma once

#include "cuda/sm90/sums.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace blockscale::cuda::sm90 {

/// Sums one tile. While one warpgroup adds, the other has the tensor cores.
template <Scheme S, int Tokens>
class Fp8Loop {
 public:
  Sums<Tokens> sums{};

  __device__ Fp8Loop(const Tile& tile, unsigned thread)
      : stages_(tile.stages),
        code_place_(static_cast<int>(__shfl_sync(~0U, thread / 128, 0)) * (kTileRows / 2 * kStageK)),
        row_scale_place_(ptx::opaque(row_scale_place(natural_row(thread, 0)))) {}

  /// The weights' ring has the tokens too. A warp's own instructions delay its next wgmma, so whatever can be is done
  /// while the present ones run.
  __device__ __forceinline__ void run(Ring& ring, Ring& /*tokens*/) {
    std::uint64_t descriptor = wgmma::swizzled_descriptor(ring.slot());
    bool filled = false;
    int stages = stages_;
#pragma unroll 1
    do {
      if (!filled) ring.wait_filled();
      const Ring current = ring;
      Scales scales;
#pragma unroll
      for (int first = 0; first < Tokens; first += kPart) {
        const bool last = first + kPart == Tokens;
        issue(wgmma::advance(descriptor, code_place_), wgmma::advance(descriptor, kTokenPlace + first * kStageK));
        if (first == 0) {
          keep_order();  // or ptxas holds a wgmma back for the scales
          scales = read_scales(current.slot());
        }
        if (last) {
          ring.advance();
          descriptor = wgmma::swizzled_descriptor(ring.slot());
          filled = ring.is_filled();
        }
        wgmma::wait();
        if (last && S != Scheme::fp8_row_blocks) current.release();
        add(first, scales, current.slot());
      }
      if (S == Scheme::fp8_row_blocks) current.release();
    } while (--stages > 0);
  }

  [[nodiscard]] __device__ static std::uint32_t strain() { return 0; }

 private:
  /// The registers cannot hold two sums of each element of the widest tile, so its stage is done in two parts.
  static constexpr int kPart = Tokens > wgmma::kWidest ? Tokens / 2 : Tokens;

  static constexpr int kTokenPlace = SharedLayout::weight_slot_bytes(traits_of(S));

  struct Scales {
    std::array<float, 2> rows{1.0F, 1.0F};
    std::array<float, kMaxTokens / kFp8Box> boxes{1.0F, 1.0F, 1.0F, 1.0F};
  };

  [[nodiscard]] __device__ Scales read_scales(ptx::Shared slot) const {
    Scales scales;
#pragma unroll
    for (int i = 0; i < 2 && S != Scheme::fp8_plain; ++i) {
      scales.rows[i] = bits_as<float>(ptx::load_shared<4>(slot + row_scale_place_ + natural_row(0, i) * sizeof(float)));
    }
    if (S == Scheme::fp8_blocks)
      scales.boxes = bits_as<decltype(scales.boxes)>(ptx::load_shared_16(slot + token_scale_place(0)));
    return scales;
  }

  __device__ __forceinline__ void issue(std::uint64_t a, std::uint64_t b) {
    using Instruction = wgmma::Instruction<kPart>;
    wgmma::fence();
    Instruction::template e4m3<0>(part_.data(), a, b);
#pragma unroll
    for (int k = 32; k < kStageK; k += 32)
      Instruction::template e4m3<1>(part_.data(), wgmma::advance(a, k), wgmma::advance(b, k));
    wgmma::commit();
  }

  __device__ __forceinline__ void add(int first, const Scales& scales, ptx::Shared slot) {
    wgmma::pin(part_);
#pragma unroll
    for (int token = first; token < first + kPart; token += kOctet) {
      float2 token_scales{scales.boxes[token / kFp8Box], scales.boxes[token / kFp8Box]};
      if (S == Scheme::fp8_row_blocks) {
        token_scales =
            bits_as<float2>(ptx::load_shared_8(slot + token_scale_place(token + first_owned_token(threadIdx.x))));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float factor = scales.rows[i / 2] * (i % 2 == 0 ? token_scales.x : token_scales.y);
        sums[token / 2 + i] = fmaf(part_[(token - first) / 2 + i], factor, sums[token / 2 + i]);
      }
    }
  }

  int stages_;
  int code_place_;
  unsigned row_scale_place_;
  Sums<kPart> part_{};
};

}  // namespace blockscale::cuda::sm90
