// The streaming kernel's inner loop: a few rows of a by one row of b, decoded in registers. The lanes run along K.
#pragma once

#include "cpu/avx2/kernels.hpp"
#include "cpu/avx2/nibbles.hpp"
#include "cpu/avx2/rows.hpp"

namespace blockscale::cpu::avx2 {

/// The values of a that the streaming kernel holds, in half of L1.
inline constexpr int kHeldValues = 4096;

/// The longest stretch that leaves room for `rows` rows, and their stride.
constexpr int streaming_depth(int rows) { return kHeldValues / rows / kStep * kStep; }

/// How many of a stretch's columns are read as Nibbles, and so must be in their order.
constexpr int nibble_columns(int bits, int length) { return bits == 4 ? length - length % kStep : 0; }

template <int Rows>
class Dots {
 public:
  /// `values` is indexed [row * streaming_depth(Rows) + k].
  BLOCKSCALE_AVX2 explicit Dots(const float* values) : values_(values) {
#pragma GCC unroll 8
    for (Run& sum : sums_) sum = {_mm256_setzero_ps(), _mm256_setzero_ps()};
  }

  /// Adds the Nibbles at column k of a step that starts at `start`.
  /// Scaling a block's sum takes fewer instructions than scaling its weights.
  template <class Row>
  BLOCKSCALE_AVX2 void add_nibbles(const Row& row, std::size_t start, std::size_t k) {
    const Nibbles nibbles(row.codes + k / 2);
#pragma GCC unroll 2
    for (int p = 0; p < Nibbles::kParts; ++p) {
      const Nibbles::Part weights = nibbles.part(p);
      const __m256 scale =
          _mm256_blend_ps(scale_at(row, k + p * kRun), scale_at(row, k + (p + Nibbles::kParts) * kRun), 0xF0);
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        const std::size_t first = start + k + p * Nibbles::kPartVectors * kLanes;
        __m256 block = _mm256_mul_ps(value(r, first), weights.vectors[0]);
#pragma GCC unroll 3
        for (int v = 1; v < Nibbles::kPartVectors; ++v) {
          block = _mm256_fmadd_ps(value(r, first + v * kLanes), weights.vectors[v], block);
        }
        add(r, p, block, scale);
      }
    }
  }

  BLOCKSCALE_AVX2 void take(std::size_t k, const Run& weights) {
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      add(r, 0, value(r, k), weights.low);
      add(r, 1, value(r, k + kLanes), weights.high);
    }
  }

  /// Adds each row's total to sums[row * kSumStride].
  BLOCKSCALE_AVX2 void finish(float* sums) const {
#pragma GCC unroll 8
    for (std::int64_t r = 0; r < Rows; ++r) {
      const __m256 eight = kTwoChains ? _mm256_add_ps(sums_[r].low, sums_[r].high) : sums_[r].low;
      const __m128 four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
      const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
      sums[r * kSumStride] += _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
    }
  }

 private:
  /// Few rows need two sums each to hide the latency of an addition. More have no registers for that.
  static constexpr bool kTwoChains = Rows <= 3;

  template <class Row>
  BLOCKSCALE_AVX2 static __m256 scale_at(const Row& row, std::size_t k) {
    return _mm256_set1_ps(row.scales.template at<Nibbles::kExponent>(k / Row::kBlock));
  }

  [[nodiscard]] BLOCKSCALE_AVX2 __m256 value(int row, std::size_t k) const {
    return _mm256_load_ps(values_ + row * streaming_depth(Rows) + k);
  }

  BLOCKSCALE_AVX2 void add(int row, int chain, __m256 x, __m256 y) {
    __m256& sum = kTwoChains && chain == 1 ? sums_[row].high : sums_[row].low;
    sum = _mm256_fmadd_ps(x, y, sum);
  }

  const float* values_;
  std::array<Run, Rows> sums_;
};

/// Adds the products of a stretch of one row of b. Meanwhile it asks for that stretch of a later row, at `later`.
template <int Rows, class Row>
BLOCKSCALE_AVX2 void dot(const float* values, Row row, const std::uint8_t* later, std::size_t length, float* sums) {
  Dots<Rows> dots(values);
  std::size_t k = 0;
  for (; k + kStep <= length; k += kStep, row.step(), later += Row::kStepBytes) {
    for (int offset = 0; offset < Row::kStepBytes; offset += kLineBytes) __builtin_prefetch(later + offset);
    if constexpr (Row::kBits == 4) {
#pragma GCC unroll 2
      for (int i = 0; i < kStep; i += Nibbles::kCodes) dots.add_nibbles(row, k, i);
    } else {
      row.read_step(k, dots);
    }
  }
  row.read_rest(k, length, dots);
  dots.finish(sums);
}

}  // namespace blockscale::cpu::avx2
