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

}  // namespace blockscale::cuda
