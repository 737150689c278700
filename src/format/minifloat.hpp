// Floating-point types narrower than FP32, converted bit for bit alike on the host and the device.
#pragma once

#include <algorithm>

#include "format/portable.hpp"

namespace blockscale {

inline constexpr std::uint32_t kFloatMagnitude = 0x7FFFFFFF;
inline constexpr std::uint32_t kFloatInfinity = 0x7F800000;
inline constexpr std::uint32_t kFloatNan = 0x7FC00000;

/// The bits of |x|. They order as the magnitudes do, with NaN above infinity.
BLOCKSCALE_INLINE std::uint32_t magnitude_bits(float x) { return bits_as<std::uint32_t>(x) & kFloatMagnitude; }

/// Sign, exponent and mantissa, with subnormals. Codes above LastFinite are NaN; encoding saturates.
template <int ExponentBits, int MantissaBits, std::uint32_t LastFinite>
struct Minifloat {
  static constexpr int kBits = 1 + ExponentBits + MantissaBits;
  static constexpr std::uint32_t kSign = 1U << (kBits - 1);
  static constexpr int kDropped = 23 - MantissaBits;  // FP32's extra mantissa bits
  static constexpr std::uint32_t kRebias = (128U - (1U << (ExponentBits - 1))) << 23;
  static constexpr std::uint32_t kLeastNormal = kRebias + (1U << 23);  // as FP32 bits, like the next
  static constexpr std::uint32_t kLargest = kRebias + (LastFinite << kDropped);

  BLOCKSCALE_INLINE static float largest() { return bits_as<float>(+kLargest); }

  BLOCKSCALE_INLINE static float decode(std::uint32_t code) noexcept {
    const std::uint32_t magnitude = code & (kSign - 1);
    auto value = bits_as<float>(kRebias + (magnitude << kDropped));
    if (magnitude >> MantissaBits == 0) {
      value = bits_as<float>(kLeastNormal + (magnitude << kDropped)) - bits_as<float>(+kLeastNormal);
    }
    if (magnitude > LastFinite) value = bits_as<float>(+kFloatNan);
    return bits_as<float>(bits_as<std::uint32_t>(value) | (code & kSign) << (32 - kBits));
  }

  /// The nearest code, ties to even, for the bits of a magnitude that is in range.
  BLOCKSCALE_INLINE static std::uint32_t round(std::uint32_t magnitude) {
    // Adding a power of two whose last place is this type's step makes the FP32 adder do the rounding.
    const std::uint32_t binade = std::max(magnitude & kFloatInfinity, +kLeastNormal);
    const std::uint32_t anchor = binade + (kDropped << 23);
    const std::uint32_t steps = bits_as<std::uint32_t>(bits_as<float>(magnitude) + bits_as<float>(anchor)) - anchor;
    return steps + ((binade - kLeastNormal) >> kDropped);
  }

  BLOCKSCALE_INLINE static std::uint32_t sign_of(float x) { return bits_as<std::uint32_t>(x) >> (32 - kBits) & kSign; }

  /// NaN gives the highest positive code: NaN where the type has one, and otherwise its largest value.
  BLOCKSCALE_INLINE static std::uint32_t encode(float x) {
    const std::uint32_t magnitude = magnitude_bits(x);
    return magnitude > kFloatInfinity ? kSign - 1 : round(std::min(magnitude, +kLargest)) | sign_of(x);
  }
};

using E2M1 = Minifloat<2, 1, 0x7>;
using E2M3 = Minifloat<2, 3, 0x1F>;
using E3M2 = Minifloat<3, 2, 0x1F>;
using E4M3 = Minifloat<4, 3, 0x7E>;

/// The scale of the MX formats: byte b means 2^(b - 127).
struct E8M0 {
  static constexpr std::uint32_t kBias = 127;
  static constexpr std::uint32_t kNan = 0xFF;

  BLOCKSCALE_INLINE static float decode(std::uint32_t byte) noexcept {
    return bits_as<float>(byte == kNan ? +kFloatNan : std::max(byte << 23, 1U << 22));  // byte 0 is a subnormal
  }
};

}  // namespace blockscale
