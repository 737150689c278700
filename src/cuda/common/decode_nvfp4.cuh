// NVFP4 to FP16 in registers, exactly.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "format/portable.hpp"

namespace blockscale::cuda {

/// Decoded values are this many times too small. Codes come out of their bits as 2^-14 of their value, and scales are
/// raised by 2^7, the most that keeps 448 finite. The least product is then 2^-17, which FP16 still holds.
inline constexpr float kDecodedShortfall = 128.0F;

/// Two adjacent blocks of one row, as stored: four words of eight codes, and two bytes of scales.
struct PackedPair {
  uint4 codes;
  std::uint32_t scales;
};

/// The same with its scales decoded.
struct BlockPair {
  uint4 codes;
  __half2 scales;

  BlockPair() = default;

  __device__ explicit BlockPair(const PackedPair& packed)
      : codes(packed.codes),
        scales(__hmul2(__nv_cvt_fp8x2_to_halfraw2(static_cast<__nv_fp8x2_storage_t>(packed.scales), __NV_E4M3),
                       __float2half2_rn(128.0F))) {}

  /// Elements (0, 4), (2, 6), (1, 5) and (3, 7) of one word, as FP16 pairs. This order takes the fewest instructions,
  /// and a sum does not mind it so long as both operands have it.
  [[nodiscard]] __device__ uint4 decode(int word) const {
    const std::uint32_t w = word == 0 ? codes.x : word == 1 ? codes.y : word == 2 ? codes.z : codes.w;
    const __half2 scale = word < 2 ? __low2half2(scales) : __high2half2(scales);
    const std::uint32_t even = top_bytes(w << 4, w << 1);
    const std::uint32_t odd = top_bytes(w, w >> 3);
    return {scaled(even << 8, scale), scaled(even, scale), scaled(odd << 8, scale), scaled(odd, scale)};
  }

 private:
  /// Four bytes s???eem?, each the top byte of an FP16 number but for the junk: bit 7 from `signs`, the rest from
  /// `rest`.
  __device__ static std::uint32_t top_bytes(std::uint32_t signs, std::uint32_t rest) {
    std::uint32_t bytes = 0;
    asm("lop3.b32 %0, %1, %2, 0x80808080, 0xE4;" : "=r"(bytes) : "r"(signs), "r"(rest));
    return bytes;
  }

  __device__ static std::uint32_t scaled(std::uint32_t bytes, const __half2& scale) {
    return bits_as<std::uint32_t>(__hmul2(bits_as<__half2>(bytes & 0x8E008E00U), scale));
  }
};

}  // namespace blockscale::cuda
