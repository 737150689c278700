// Codes to FP16 or BF16 in registers, exactly.
//
// A decoder works on a run: 32 adjacent codes of one row. It yields each eight of them as four pairs, of elements
// (0, 4), (2, 6), (1, 5) and (3, 7). That order takes the fewest instructions, and a sum does not mind it so long as
// both operands have it. Some can also keep the order of K.
//
// Most place a code's bits at the bottom of the wider type's exponent, which gives its value times a fixed power of
// two, subnormals included. Multiplications then undo that power and apply the scale.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <array>
#include <tuple>

#include "cuda/common/ptx.cuh"
#include "plan/route.hpp"

namespace blockscale::cuda {

inline constexpr int kRun = 32;

/// A run's codes, as stored.
template <int Bits>
using Codes = std::array<std::uint32_t, Bits>;

/// Puts eight 16-bit values in the decoders' order, or takes them back out of it.
__device__ __forceinline__ uint4 reorder(uint4 v) {
  return {__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.y, v.w, 0x5410), __byte_perm(v.x, v.z, 0x7632),
          __byte_perm(v.y, v.w, 0x7632)};
}

template <class Map>
__device__ __forceinline__ uint4 each_pair(uint4 v, Map map) {
  return {map(v.x), map(v.y), map(v.z), map(v.w)};
}

/// Two numbers cut short to BF16.
__device__ __forceinline__ std::uint32_t top_halves(float low, float high) {
  return __byte_perm(bits_as<std::uint32_t>(low), bits_as<std::uint32_t>(high), 0x7632);
}

/// Eight FP16 values are the sum of two parts that BF16 holds: their top 8 bits (part 0), and the rest.
__device__ __forceinline__ uint4 bf16_part(uint4 halves, int part) {
  return each_pair(halves, [part](std::uint32_t pair) {
    const auto cut = [part](float x) {
      if (part == 0) return x;
      return isfinite(x) ? x - bits_as<float>(bits_as<std::uint32_t>(x) & 0xFFFF0000U) : 0.0F;
    };
    const float2 values = __half22float2(bits_as<__half2>(pair));
    return top_halves(cut(values.x), cut(values.y));
  });
}

template <class Pair>
__device__ __forceinline__ uint4 times(uint4 values, const Pair& factor) {
  return each_pair(values, [&](std::uint32_t v) { return bits_as<std::uint32_t>(__hmul2(bits_as<Pair>(v), factor)); });
}

/// 2^exponent, twice.
__device__ __forceinline__ __nv_bfloat162 bf16_power(int exponent) {
  return bits_as<__nv_bfloat162>((127 + exponent) * 0x00800080);
}

/// The two E4M3 codes in half 0 or half 1 of a word. Written as a shift, the choice costs an instruction.
__device__ __forceinline__ __half2 e4m3_pair(std::uint32_t word, int half = 0) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
  // Each code goes to the bottom of FP16's exponent. Only NaN's magnitude carries, into the exponent's top bit.
  const std::uint32_t codes = __byte_perm(word, 0, half == 0 ? 0x1404 : 0x3424);
  const std::uint32_t magnitudes = codes & 0x7F007F00U;
  const std::uint32_t placed = (magnitudes | ((magnitudes + 0x01000100U) & 0x80008000U)) >> 1;
  return __hmul2(bits_as<__half2>(placed | (codes & 0x80008000U)), __float2half2_rn(0x1p8F));
#else
  std::array<std::uint16_t, 2> halves{};
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return __nv_cvt_fp8x2_to_halfraw2(halves[half], __NV_E4M3);
#endif
}

/// The E2M1 codes at a bit of each half as BF16, at 2^-126 of their values. All other bits are clear.
__device__ __forceinline__ std::uint32_t place_e2m1_pair(std::uint32_t bits, int at) {
  // One multiplication copies a code to where its sign belongs, and to where the rest does.
  return bits * (0x1040U >> at) & 0x81C081C0U;
}

/// The same for eight codes.
__device__ __forceinline__ uint4 place_e2m1(std::uint32_t w) {
  const auto place = [](std::uint32_t bits, int at) { return place_e2m1_pair(bits & 0x000F000FU << at, at); };
  return {place(w, 0), place(w >> 8, 0), place(w, 4), place(w >> 8, 4)};
}

/// The same in their own order, a pair for each byte.
__device__ __forceinline__ uint4 place_e2m1_bytes(std::uint32_t w) {
  return each_pair({0x8480, 0x8581, 0x8682, 0x8783}, [w](std::uint32_t selector) {
    return place_e2m1_pair(ptx::permute(w & 0x0F0F0F0FU, w >> 4 & 0x0F0F0F0FU, selector), 0);
  });
}

/// Decoded NVFP4 values are this many times too small: the scale also undoes the placing, but 448 must stay finite.
/// The least product is then 2^-17, which FP16 still holds.
inline constexpr float kNvfp4Shortfall = 128.0F;

/// How many times too small the decoded values of an operand are.
BLOCKSCALE_INLINE constexpr float shortfall(Kind kind) { return kind == Kind::nvfp4 ? kNvfp4Shortfall : 1.0F; }

struct Nvfp4Decoder {
  static constexpr int kBits = 4;
  static constexpr int kScaleBytes = 2;       ///< Of a run.
  static constexpr std::uint32_t kBlank = 0;  ///< Scale bytes that are safe where there are none.
  static constexpr bool kHasLimits = false;
};

struct Nvfp4ToF16 : Nvfp4Decoder {
  using Scale = __half2;

  __device__ explicit Nvfp4ToF16(Kind /*kind*/) {}

  __device__ static Scale scale(std::uint32_t bytes) {
    return __hmul2(e4m3_pair(bytes), __float2half2_rn(0x1p14F / kNvfp4Shortfall));
  }

  __device__ static uint4 decode(const Codes<4>& codes, const Scale& scales, int eighth) {
    const std::uint32_t w = codes[eighth];
    const std::uint32_t even = top_bytes(w << 4, w << 1);
    const std::uint32_t odd = top_bytes(w, w >> 3);
    const uint4 placed = each_pair({even << 8, even, odd << 8, odd}, [](std::uint32_t v) { return v & 0x8E008E00U; });
    return times(placed, eighth < 2 ? __low2half2(scales) : __high2half2(scales));
  }

 private:
  /// Four bytes s???eem?, each the top byte of an FP16 number but for the junk: bit 7 from `signs`, the rest from
  /// `rest`.
  __device__ static std::uint32_t top_bytes(std::uint32_t signs, std::uint32_t rest) {
    std::uint32_t bytes = 0;
    asm("lop3.b32 %0, %1, %2, 0x80808080, 0xE4;" : "=r"(bytes) : "r"(signs), "r"(rest));
    return bytes;
  }
};

struct Nvfp4ToBf16 : Nvfp4Decoder {
  using Scale = __nv_bfloat162;

  __device__ explicit Nvfp4ToBf16(Kind /*kind*/) {}

  __device__ static Scale scale(std::uint32_t bytes) {
    const float2 values = __half22float2(e4m3_pair(bytes));
    return __hmul2(bits_as<Scale>(top_halves(values.x, values.y)), __float2bfloat162_rn(0x1p126F / kNvfp4Shortfall));
  }

  __device__ static uint4 decode(const Codes<4>& codes, const Scale& scales, int eighth) {
    return times(place_e2m1(codes[eighth]), eighth < 2 ? __low2bfloat162(scales) : __high2bfloat162(scales));
  }

  /// For a byte from each eighth of a run.
  __device__ static uint4 decode_bytes(std::uint32_t bytes, const Scale& scales) {
    const uint4 front = times(place_e2m1_bytes(bytes), __low2bfloat162(scales));
    const uint4 back = times(place_e2m1_bytes(bytes), __high2bfloat162(scales));
    return {front.x, front.y, back.z, back.w};
  }
};

/// BF16 holds an MX element times its scale, but for the most extreme scales. Rows that have one are computed again.
template <int Bits>
struct MxDecoder {
  using Scale = __nv_bfloat162;
  static constexpr int kBits = Bits;
  static constexpr int kScaleBytes = 1;
  static constexpr std::uint32_t kBlank = E8M0::kBias;
  static constexpr bool kHasLimits = true;

  /// It gives infinity for NaN, which is past the limit too.
  __device__ static Scale scale(std::uint32_t byte) { return bits_as<Scale>(max(byte * 0x00800080U, 0x00400040U)); }

  /// At least kTooLarge if the run may not be decoded exactly.
  __device__ static std::uint32_t strain(const Codes<Bits>& /*codes*/, std::uint32_t byte) { return byte; }
};

inline constexpr std::uint32_t kTooLarge = 247;   ///< With this scale byte, 448 overflows.
inline constexpr std::uint32_t kLargeEnough = 3;  ///< Below this one, E4M3's least value underflows.

/// A decoder whose placed codes need a multiplication to undo the placing, besides that by the scale.
template <class Decoder>
concept Placing = requires(Decoder decoder) { decoder.unplace(); };

/// Up to this scale byte, which real weights seldom pass, BF16 holds the product of those two factors.
inline constexpr std::uint32_t kFoldable = 128;

struct Mxfp4ToBf16 : MxDecoder<4> {
  __device__ explicit Mxfp4ToBf16(Kind /*kind*/) {}

  __device__ static uint4 place(const Codes<4>& codes, int eighth) { return place_e2m1(codes[eighth]); }
  __device__ static uint4 place_bytes(std::uint32_t bytes) { return place_e2m1_bytes(bytes); }
  __device__ static Scale unplace() { return bf16_power(126); }

  __device__ static uint4 decode(const Codes<4>& codes, const Scale& scale, int eighth) {
    return times(times(place(codes, eighth), unplace()), scale);
  }
};

/// For both element types. Bits is 6 for packed codes, and 8 for a byte each.
template <int Bits>
class Mxfp6ToBf16 : public MxDecoder<Bits> {
 public:
  __device__ explicit Mxfp6ToBf16(Kind kind)
      : drop_(kind == Kind::mxfp6_e2m3 ? 6 : 5),
        mask_(0x80008000U | 0x7C007C00U >> drop_),
        unplace_(bf16_power(kind == Kind::mxfp6_e2m3 ? 126 : 124)) {}

  [[nodiscard]] __device__ __nv_bfloat162 unplace() const { return unplace_; }

  [[nodiscard]] __device__ uint4 decode(const Codes<Bits>& codes, const __nv_bfloat162& scale, int eighth) const {
    return times(times(place(codes, eighth), unplace_), scale);
  }

  [[nodiscard]] __device__ uint4 place(const Codes<Bits>& codes, int eighth) const {
    // Each half of `front` has codes 0 and 1 of a group of four, and each half of `back` has codes 2 and 3.
    const int first = eighth * Bits;
    const auto window = [&](int byte) {
      const int at = first % 4 + byte;
      return __byte_perm(codes[first / 4], codes[first / 4 + 1], at * 0x1111 + Bits / 2 * 0x1100 + 0x1010);
    };
    constexpr int kBackByte = 2 * Bits / 8;
    constexpr int kBackBit = 2 * Bits % 8;
    const std::uint32_t front = window(0);
    const std::uint32_t back = window(kBackByte);
    return {pair(front, 0), pair(back, kBackBit), pair(front, Bits), pair(back, kBackBit + Bits)};
  }

 private:
  [[nodiscard]] __device__ std::uint32_t pair(std::uint32_t halves, int at) const {
    const std::uint32_t top = halves << (10 - at) & 0xFC00FC00U;
    return (top | top >> drop_) & mask_;
  }

  int drop_;
  std::uint32_t mask_;
  __nv_bfloat162 unplace_;
};

/// For MXFP8, and with blank scales for the FP8 formats. It goes through FP16 and FP32, which keeps NaN.
struct E4m3ToBf16 : MxDecoder<8> {
  __device__ explicit E4m3ToBf16(Kind /*kind*/) {}

  __device__ static std::uint32_t strain(const Codes<8>& codes, std::uint32_t byte) {
    std::uint32_t any = 0;
    for (const std::uint32_t word : codes) any |= word;
    return byte < kLargeEnough && (any & 0x7F7F7F7FU) != 0 ? kTooLarge : byte;
  }

  /// With no scale.
  __device__ static uint4 widen(const Codes<8>& codes, int eighth) {
    const std::array<float2, 4> v = to_floats(codes, eighth);
    return {top_halves(v[0].x, v[2].x), top_halves(v[1].x, v[3].x), top_halves(v[0].y, v[2].y),
            top_halves(v[1].y, v[3].y)};
  }

  __device__ static uint4 decode(const Codes<8>& codes, const Scale& scale, int eighth) {
    return times(widen(codes, eighth), scale);
  }

  __device__ static uint4 decode_in_order(const Codes<8>& codes, const Scale& scale, int eighth) {
    const std::array<float2, 4> v = to_floats(codes, eighth);
    return times(each_pair({0, 1, 2, 3}, [&](std::uint32_t i) { return top_halves(v[i].x, v[i].y); }), scale);
  }

 private:
  __device__ static std::array<float2, 4> to_floats(const Codes<8>& codes, int eighth) {
    const auto two = [&](int i) { return __half22float2(e4m3_pair(codes[2 * eighth + i / 2], i % 2)); };
    return {two(0), two(1), two(2), two(3)};
  }
};

struct E4m3ToF16 {
  struct Scale {};
  static constexpr int kBits = 8;
  static constexpr int kScaleBytes = 0;
  static constexpr std::uint32_t kBlank = 0;
  static constexpr bool kHasLimits = false;

  __device__ explicit E4m3ToF16(Kind /*kind*/) {}

  __device__ static Scale scale(std::uint32_t /*bytes*/) { return {}; }

  __device__ static uint4 widen(const Codes<8>& codes, int eighth) {
    const std::uint32_t even = __byte_perm(codes[2 * eighth], codes[2 * eighth + 1], 0x6240);
    const std::uint32_t odd = __byte_perm(codes[2 * eighth], codes[2 * eighth + 1], 0x7351);
    return bits_as<uint4>(std::array{e4m3_pair(even, 0), e4m3_pair(even, 1), e4m3_pair(odd, 0), e4m3_pair(odd, 1)});
  }

  __device__ static uint4 decode(const Codes<8>& codes, const Scale& /*scale*/, int eighth) {
    return widen(codes, eighth);
  }

  __device__ static uint4 decode_in_order(const Codes<8>& codes, const Scale& /*scale*/, int eighth) {
    return each_pair({0, 1, 2, 3}, [&](std::uint32_t i) {
      return bits_as<std::uint32_t>(e4m3_pair(codes[2 * eighth + i / 2], static_cast<int>(i % 2)));
    });
  }
};

/// A decoder to which the order of K costs nothing more.
template <class Decoder>
concept Orderly = requires { &Decoder::decode_in_order; };

/// In the order of plan::Scheme. On the FP8 tensor cores, the wide kernel uses only a decoder's sizes.
using Decoders =
    std::tuple<Nvfp4ToF16, Nvfp4ToBf16, Mxfp4ToBf16, Mxfp6ToBf16<6>, Mxfp6ToBf16<8>, E4m3ToBf16, E4m3ToBf16, E4m3ToF16,
               E4m3ToF16, E4m3ToF16, E4m3ToF16, E4m3ToF16, Nvfp4ToBf16, Mxfp4ToBf16, Mxfp4ToBf16, Mxfp4ToBf16>;

template <plan::Scheme S>
using DecoderOf = std::tuple_element_t<static_cast<int>(S), Decoders>;

/// Reads the first `present` values of a run from global memory, in whole pieces, and gives zeros for the rest.
template <int Bits, class Piece>
__device__ __forceinline__ Codes<Bits> load_run(const std::uint8_t* from, int present) {
  std::array<Piece, sizeof(Codes<Bits>) / sizeof(Piece)> pieces{};
#pragma unroll
  for (int i = 0; i < static_cast<int>(pieces.size()); ++i) {
    // K is a multiple of 16, so a run is whole, half there or absent.
    const int first_value = i * static_cast<int>(sizeof(Piece)) * 8 / Bits / 16 * 16;
    if (first_value < present) pieces[i] = reinterpret_cast<const Piece*>(from)[i];
  }
  return bits_as<Codes<Bits>>(pieces);
}

__device__ __forceinline__ uint4 eighth_of(const Codes<16>& values, int eighth) {
  return {values[4 * eighth], values[4 * eighth + 1], values[4 * eighth + 2], values[4 * eighth + 3]};
}

}  // namespace blockscale::cuda
