// The codes of one run: made from values, and moved to and from memory in each packing.
#pragma once

#include "format/item.hpp"
#include "format/run.hpp"

namespace blockscale {

/// Lowest first. 4-bit codes fill two words, and all others take a byte each.
using RunCodes = std::array<std::uint32_t, 4>;

template <class Element>
inline constexpr int kSlotBits = Element::kBits == 4 ? 4 : 8;

/// The word of RunCodes that holds the values from `x` on.
template <class Element>
BLOCKSCALE_INLINE std::uint32_t encode_word(const float* x) {
  std::uint32_t word = 0;
  for (int i = 0; i < 32 / kSlotBits<Element>; ++i) word |= Element::encode(x[i]) << i * kSlotBits<Element>;
  return word;
}

// The same bits in a few instructions. A NaN must have a clear sign, as those that a GPU computes have.
#ifdef __CUDA_ARCH__
/// For a value within E2M1's range. `anchor` is the same, but at least 1.5 in magnitude. The last place of 2^22 times
/// that is E2M1's step there, and even at a tie, so a difference with it rounds.
BLOCKSCALE_INLINE float round_to_e2m1(float value, float anchor) {
  return fmaf(anchor, 0x1p22F, -fmaf(anchor, 0x1p22F, -value));
}

/// E2M1 is the bottom of FP32's range, with one bit of its mantissa.
template <>
BLOCKSCALE_INLINE std::uint32_t encode_word<E2M1>(const float* x) {
  std::uint32_t magnitudes = 0;
  std::uint32_t tops = 0;
  for (int i = 7; i >= 0; --i) {
    const float magnitude = fminf(fabsf(x[i]), E2M1::largest());
    const auto code = bits_as<std::uint32_t>(round_to_e2m1(magnitude, fmaxf(magnitude, 1.5F)) * 0x1p-126F);
    magnitudes += 4 * i > E2M1::kDropped ? code << (4 * i - E2M1::kDropped) : code >> (E2M1::kDropped - 4 * i);
    tops = __funnelshift_l(bits_as<std::uint32_t>(x[i]), tops, 4);
  }
  return magnitudes | (tops & 0x88888888);
}

#if __CUDA_ARCH__ >= 890
template <>
BLOCKSCALE_INLINE std::uint32_t encode_word<E4M3>(const float* x) {
  std::uint32_t word = 0;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  return word;
}

__device__ __forceinline__ std::uint32_t encode_e5m2_word(const float* x) {
  std::uint32_t word = 0;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e5m2x2.f32 low, %2, %1; cvt.rn.satfinite.e5m2x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  return word;
}

/// A 6-bit type is the bottom of the range of the 8-bit type that has the same mantissa, but for its sign's place.
template <class Element>
__device__ __forceinline__ std::uint32_t encode_6_bit_word(const float* x) {
  constexpr bool kInE4M3 = std::is_same_v<Element, E2M3>;
  std::array<float, 4> lowered;
  for (int i = 0; i < 4; ++i) {
    asm("min.xorsign.abs.f32 %0, %1, %2;" : "=f"(lowered[i]) : "f"(x[i]), "f"(Element::largest()));
    lowered[i] *= kInE4M3 ? 0x1p-6F : 0x1p-12F;
  }
  const std::uint32_t word = kInE4M3 ? encode_word<E4M3>(lowered.data()) : encode_e5m2_word(lowered.data());
  return (word & 0x1F1F1F1F) | (word >> 2 & 0x20202020);
}

template <>
BLOCKSCALE_INLINE std::uint32_t encode_word<E2M3>(const float* x) {
  return encode_6_bit_word<E2M3>(x);
}

template <>
BLOCKSCALE_INLINE std::uint32_t encode_word<E3M2>(const float* x) {
  return encode_6_bit_word<E3M2>(x);
}
#endif
#endif

template <class Element>
BLOCKSCALE_INLINE RunCodes encode_run(const RunValues& x) {
  constexpr int kInWord = 32 / kSlotBits<Element>;
  RunCodes codes{};
  for (int i = 0; i < kRunLength / kInWord; ++i) codes[i] = encode_word<Element>(&x[i * kInWord]);
  return codes;
}

template <class Element>
BLOCKSCALE_INLINE RunCodes encode_scaled_run(const RunValues& x, float factor) {
  return encode_run<Element>(multiply_run(x, factor));
}

/// The factor is a power of two, or 0.
template <class Element>
BLOCKSCALE_INLINE RunCodes encode_scaled_run(const RunBits<BFloat16>& x, float factor) {
  RunValues values = widen_run<BFloat16>(x);
  for (float& value : values) value *= factor;
  return encode_run<Element>(values);
}

#ifdef __CUDA_ARCH__
/// The code of a magnitude v is the least of 2v, v + 2, v / 2 + 4 and 7, rounded. In BF16, a sum with 128 does that
/// rounding and leaves the result in its low byte.
template <>
BLOCKSCALE_INLINE RunCodes encode_scaled_run<E2M1>(const RunBits<BFloat16>& x, float factor) {
  const auto pairs = bits_as<RunPairs>(x);
  const auto two = [&](int i) {
    const auto both = [](float value) { return __float2bfloat162_rn(value); };
    const __nv_bfloat162 v = __hmul2_rn(__habs2(bits_as<__nv_bfloat162>(pairs[i])), both(factor));
    const auto line = [&](float slope, float start) { return __hfma2(v, both(slope), both(128 + start)); };
    return bits_as<std::uint32_t>(__hmin2(__hmin2(line(2, 0), line(1, 2)), __hmin2(line(0.5F, 4), both(128 + 7))));
  };
  const auto four = [&](int i) {
    return __byte_perm(two(i), two(i + 1), 0x6420) | (__byte_perm(pairs[i], pairs[i + 1], 0x7531) >> 4 & 0x08080808);
  };
  const auto eight = [&](int i) {
    return __byte_perm(four(i), four(i + 2), 0x6420) + 16 * __byte_perm(four(i), four(i + 2), 0x7531);
  };
  return {eight(0), eight(4)};
}
#endif

/// The code of one value, and what that code stands for.
BLOCKSCALE_INLINE std::pair<std::uint32_t, float> round_to_e4m3(float x) {
#if __CUDA_ARCH__ >= 890
  std::uint16_t code = 0;
  std::uint32_t halves = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(code) : "f"(x));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(code));
  return {code, Float16::widen(halves & 0xFFFF)};
#else
  return {E4M3::encode(x), E4M3::decode(E4M3::encode(x))};
#endif
}

template <class Element>
BLOCKSCALE_INLINE RunValues decode_run(const RunCodes& codes) {
  constexpr int kInWord = 32 / kSlotBits<Element>;
  RunValues values;
  for (int i = 0; i < kRunLength; ++i)
    values[i] = Element::decode(codes[i / kInWord] >> i % kInWord * kSlotBits<Element>);
  return values;
}

template <class Element>
BLOCKSCALE_INLINE RunCodes without_negative_zeros(RunCodes codes) {
  constexpr std::uint32_t kMagnitudes = 0xFFFFFFFF / ((1U << kSlotBits<Element>)-1) * (Element::kSign - 1);
  // The sum carries into a code's sign unless its magnitude is 0.
  for (std::uint32_t& word : codes) word &= ((word & kMagnitudes) + kMagnitudes) | kMagnitudes;
  return codes;
}

/// On a GPU that is quicker than to keep them, since each value can carry its sign through the rounding.
BLOCKSCALE_INLINE RunCodes encode_e2m1_run_without_negative_zeros(RunValues x) {
#if __CUDA_ARCH__ >= 890
  for (float& value : x) {
    float anchor = 0;
    asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(E2M1::largest()));
    asm("max.xorsign.abs.f32 %0, %1, %2;" : "=f"(anchor) : "f"(value), "f"(1.5F));
    value = round_to_e2m1(value, anchor) * 0x1p-6F;  // the bottom of E4M3's range
  }
  const auto merge = [](std::uint32_t mask, std::uint32_t in, std::uint32_t out) {
    return (in & mask) | (out & ~mask);
  };
  const auto word = [&](int first) {
    const auto bytes = [&](int i) { return encode_word<E4M3>(std::array{x[i], x[i + 2], x[i + 4], x[i + 6]}.data()); };
    const std::uint32_t even = bytes(first);
    const std::uint32_t odd = bytes(first + 1);
    return merge(0xF0F0F0F0, merge(0x80808080, odd, odd << 2), merge(0x08080808, even >> 4, even >> 2));
  };
  return {word(0), word(kRunLength / 2)};
#else
  return without_negative_zeros<E2M1>(encode_run<E2M1>(x));
#endif
}

using PackedFp6 = std::array<std::uint32_t, 3>;

BLOCKSCALE_INLINE PackedFp6 pack_fp6(RunCodes codes) {
  for (std::uint32_t& word : codes) {
    word = (word & 0x003F003F) | (word >> 2 & 0x0FC00FC0);
    word = (word & 0xFFF) | (word >> 4 & 0xFFF000);
  }
  return {codes[0] | codes[1] << 24, codes[1] >> 8 | codes[2] << 16, codes[2] >> 16 | codes[3] << 8};
}

BLOCKSCALE_INLINE RunCodes unpack_fp6(const PackedFp6& packed) {
  RunCodes codes{packed[0], packed[0] >> 24 | packed[1] << 8, packed[1] >> 16 | packed[2] << 16, packed[2] >> 8};
  for (std::uint32_t& word : codes) {
    word = (word & 0xFFF) | (word << 4 & 0x0FFF0000);
    word = (word & 0x003F003F) | (word << 2 & 0x3F003F00);
  }
  return codes;
}

/// `bits` is what a code takes in memory.
BLOCKSCALE_INLINE RunCodes load_codes(const std::uint8_t* from, int bits) {
  if (bits == 8) return load_item<RunCodes>(from);
  if (bits == 6) return unpack_fp6(load_item<PackedFp6>(from));
  const auto words = load_item<std::array<std::uint32_t, 2>>(from);
  return {words[0], words[1]};
}

BLOCKSCALE_INLINE void store_codes(std::uint8_t* to, const RunCodes& codes, int bits) {
  if (bits == 8) {
    store_item(to, codes);
  } else if (bits == 6) {
    store_item(to, pack_fp6(codes));
  } else {
    store_item(to, std::array{codes[0], codes[1]});
  }
}

}  // namespace blockscale
