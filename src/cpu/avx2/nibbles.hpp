// The streaming kernel's decoder of 4-bit codes: byte lookups give BF16, in an order that the rows of a are brought to.
// It costs half as much as a decoder that keeps the order.
#pragma once

#include <array>

#include "cpu/avx2/simd.hpp"

namespace blockscale::cpu::avx2 {

/// 64 codes as two parts. Part p holds run p in the lower lanes of four vectors, and run p + 2 in their upper lanes.
/// Lane i of vector v holds the run's code 4i + v.
class Nibbles {
 public:
  static constexpr int kCodes = 4 * kRun;
  static constexpr int kParts = 2;
  static constexpr int kPartVectors = 4;
  /// Values come doubled. A whole number's product with an FP32 value loses nothing to underflow.
  static constexpr int kExponent = -1;

  struct Part {
    __m256 vectors[kPartVectors];  // NOLINT(modernize-avoid-c-arrays): std::array drops the vector type's attributes
  };

  BLOCKSCALE_AVX2 explicit Nibbles(const std::uint8_t* codes) {
    const __m256i bytes = load_32_bytes(codes);
    const __m256i mask = _mm256_set1_epi8(0xF);
    even_ = look_up(_mm256_and_si256(bytes, mask));
    odd_ = look_up(_mm256_and_si256(_mm256_srli_epi16(bytes, 4), mask));
  }

  [[nodiscard]] BLOCKSCALE_AVX2 Part part(int index) const {
    const Run even = widen(even_, index);
    const Run odd = widen(odd_, index);
    return {{even.low, odd.low, even.high, odd.high}};
  }

  /// Brings kCodes values to the order of the parts.
  BLOCKSCALE_AVX2 static void reorder(float* values) {
    std::array<float, kCodes> ordered;
    std::copy_n(values, kCodes, ordered.begin());
#pragma GCC unroll 64
    for (int k = 0; k < kCodes; ++k) {
      const int run = k / kRun;
      values[(run % kParts * kPartVectors + k % kPartVectors) * kLanes + run / kParts * 4 + k % kRun / 4] = ordered[k];
    }
  }

 private:
  /// The two bytes of 32 BF16 values.
  struct Bytes {
    __m256i low;
    __m256i high;
  };

  /// 0, 1, 2, 3, 4, 6, 8 and 12 are 0x0000, 0x3F80, 0x4000, 0x4040, 0x4080, 0x40C0, 0x4100 and 0x4140.
  BLOCKSCALE_AVX2 static Bytes look_up(__m256i codes) {
    constexpr std::int64_t kLow = 0x4000C08040008000;
    constexpr std::int64_t kHigh = 0x4141404040403F00;
    constexpr auto kNegative = static_cast<std::int64_t>(kHigh | 0x8080808080808080);
    return {_mm256_shuffle_epi8(_mm256_set1_epi64x(kLow), codes),
            _mm256_shuffle_epi8(_mm256_setr_epi64x(kHigh, kNegative, kHigh, kNegative), codes)};
  }

  BLOCKSCALE_AVX2 static Run widen(const Bytes& bytes, int part) {
    const __m256i pairs =
        part == 0 ? _mm256_unpacklo_epi8(bytes.low, bytes.high) : _mm256_unpackhi_epi8(bytes.low, bytes.high);
    return {_mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16)),
            _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(~0xFFFF)))};
  }

  Bytes even_;
  Bytes odd_;
};

}  // namespace blockscale::cpu::avx2
