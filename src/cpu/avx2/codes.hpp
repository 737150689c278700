// From the codes of a run to FP16, whose subnormals serve every narrower type and which one instruction widens.
// A code keeps its own exponent bias, so each FP16 is the code's value over 2^kExponent. Only the run's bytes are read.
#pragma once

#include "cpu/avx2/simd.hpp"
#include "format/item.hpp"

namespace blockscale::cpu::avx2 {

/// For the types without NaN. A code takes `Bits` in memory.
template <class Element, int Bits = Element::kBits>
struct Codes {
  static constexpr int kBits = Bits;
  static constexpr int kExponentBits = Element::kBits - 1 - (23 - Element::kDropped);
  static constexpr int kExponent = 16 - (1 << (kExponentBits - 1));

  BLOCKSCALE_AVX2 static __m256i halves(const std::uint8_t* run) {
    constexpr int kShift = 5 - kExponentBits;
    constexpr auto kKept = static_cast<std::int16_t>(0x8000 | (Element::kSign - 1) << (16 - Element::kBits - kShift));
    return _mm256_and_si256(_mm256_srai_epi16(at_top(run), kShift), _mm256_set1_epi16(kKept));
  }

 private:
  /// The upper half of a register is given the run's last eight bytes, and the lower half its first eight.
  static constexpr int kUpperStart = kRun * Bits / 8 - 8;

  struct Unpacking {
    std::array<std::uint8_t, std::size_t{2} * kRun> bytes;  ///< The two that hold each code.
    std::array<std::uint16_t, kRun> multipliers;            ///< AVX2 has no shift by lane for 16 bits.
  };

  static constexpr Unpacking kUnpacking = [] {
    Unpacking unpacking{};
    for (int i = 0; i < kRun; ++i) {
      const int byte = i * Bits / 8 - (i < kLanes ? 0 : kUpperStart);
      unpacking.bytes[2 * i] = byte;
      unpacking.bytes[2 * i + 1] = byte + 1;
      unpacking.multipliers[i] = 1 << (16 - Element::kBits - i * Bits % 8);
    }
    return unpacking;
  }();

  /// Each code at the top of 16 bits, with junk below it.
  BLOCKSCALE_AVX2 static __m256i at_top(const std::uint8_t* run) {
    if constexpr (Bits == 8) return _mm256_slli_epi16(_mm256_cvtepu8_epi16(load_16_bytes(run)), 16 - Element::kBits);
    __m256i bytes = _mm256_set1_epi64x(load_item<std::int64_t>(run));
    if constexpr (kUpperStart != 0) {
      bytes = _mm256_blend_epi32(bytes, _mm256_set1_epi64x(load_item<std::int64_t>(run + kUpperStart)), 0xF0);
    }
    return _mm256_mullo_epi16(_mm256_shuffle_epi8(bytes, load_32_bytes(kUnpacking.bytes.data())),
                              load_32_bytes(kUnpacking.multipliers.data()));
  }
};

template <>
struct Codes<E4M3> {
  static constexpr int kBits = 8;
  static constexpr int kExponent = 8;

  BLOCKSCALE_AVX2 static __m256i halves(const std::uint8_t* run) {
    // Bit 14 starts as a copy of the sign, and must end as 1 in NaN alone. Only NaN's magnitude carries into it.
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16_bytes(run)), 7);
    const __m256i carried = _mm256_add_epi16(shifted, _mm256_set1_epi16(1 << 7));
    return _mm256_xor_si256(shifted, _mm256_and_si256(carried, _mm256_set1_epi16(1 << 14)));
  }
};

}  // namespace blockscale::cpu::avx2
