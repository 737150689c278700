// The decoders of the weights serve quantized tokens too, but are then chosen at run time.
#pragma once

#include "cuda/common/decoders.cuh"

namespace blockscale::cuda {

/// Calls visit(decoder). MX tokens are never decoded to FP16.
template <class Visit>
__device__ __forceinline__ void with_token_decoder(const Matrix& a, bool fp16, Visit visit) {
  if (fp16) {
    a.kind == Kind::nvfp4 ? visit(Nvfp4ToF16(a.kind)) : visit(E4m3ToF16(a.kind));
  } else if (a.kind >= Kind::mxfp8) {
    visit(E4m3ToBf16(a.kind));
  } else if (a.bits == 4) {
    a.kind == Kind::nvfp4 ? visit(Nvfp4ToBf16(a.kind)) : visit(Mxfp4ToBf16(a.kind));
  } else {
    a.bits == 6 ? visit(Mxfp6ToBf16<6>(a.kind)) : visit(Mxfp6ToBf16<8>(a.kind));
  }
}

/// Unlike a weight's, it keeps NaN, so that rows of padding need no repair.
template <class Decoder>
__device__ __forceinline__ Decoder::Scale token_scale(std::uint32_t bytes) {
  if constexpr (Decoder::kHasLimits) {
    if (bytes == E8M0::kNan) return bits_as<typename Decoder::Scale>(~0U);
  }
  return Decoder::scale(bytes);
}

/// A run of a token, in 16 bits and the decoders' order.
struct ConvertedRun {
  std::array<uint4, 4> eighths;
  bool fits;  ///< Or else BF16 may not have held its values.

  __device__ __forceinline__ static ConvertedRun of(const Codes<16>& values, bool fits) {
    const auto eighth = [&](int i) { return reorder(eighth_of(values, i)); };
    return {{eighth(0), eighth(1), eighth(2), eighth(3)}, fits};
  }

  template <class Decoder>
  __device__ __forceinline__ static ConvertedRun of(const Decoder& decoder, const Codes<Decoder::kBits>& codes,
                                                    std::uint32_t scale_bytes) {
    ConvertedRun run{{}, true};
    const auto scale = token_scale<Decoder>(scale_bytes);
#pragma unroll
    for (int eighth = 0; eighth < 4; ++eighth) run.eighths[eighth] = decoder.decode(codes, scale, eighth);
    if constexpr (Decoder::kHasLimits)
      run.fits = scale_bytes == E8M0::kNan || Decoder::strain(codes, scale_bytes) < kTooLarge;
    return run;
  }
};

/// The scale bytes of a token's run, the same in each stage. Its rows are aligned.
class RunScales {
 public:
  __device__ RunScales(const Matrix& a, int row, int col)
      : first_(a.kind <= Kind::mxfp8 ? ptx::opaque(a.scale_at(row, col)) : nullptr),
        step_(a.interleaved ? Interleaved::kAtomBytes : Interleaved::kBlocks) {}

  /// `two` is for NVFP4.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t load(int stage, bool present, bool two) const {
    if (first_ == nullptr || !present) return two ? 0 : E8M0::kBias;
    if (!two) return *ptx::advanced(first_, stage, step_);
    return *reinterpret_cast<const std::uint16_t*>(ptx::advanced(first_, stage, 2 * step_));
  }

 private:
  const std::uint8_t* first_;
  unsigned step_;
};

}  // namespace blockscale::cuda
