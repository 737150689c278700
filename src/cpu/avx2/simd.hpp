// Only functions marked BLOCKSCALE_AVX2 use the vector instructions, so the library loads on any x86 processor.
#pragma once

#include <immintrin.h>

#include "format/dense.hpp"

#define BLOCKSCALE_AVX2 [[gnu::target("avx2,fma,f16c")]]

namespace blockscale::cpu::avx2 {

inline constexpr int kLanes = 8;
inline constexpr int kLineBytes = 64;

/// K is a multiple of this in every format, and no block of scales ends inside one.
inline constexpr int kRun = 2 * kLanes;

/// The values of a run.
struct Run {
  __m256 low;
  __m256 high;
};

BLOCKSCALE_AVX2 inline __m128i load_16_bytes(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}

BLOCKSCALE_AVX2 inline __m256i load_32_bytes(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

// Eight values of an unquantized type.

BLOCKSCALE_AVX2 inline __m256 widen(Float32 /*type*/, const void* from) {
  return _mm256_castsi256_ps(load_32_bytes(from));
}

BLOCKSCALE_AVX2 inline __m256 widen(Float16 /*type*/, const void* from) { return _mm256_cvtph_ps(load_16_bytes(from)); }

BLOCKSCALE_AVX2 inline __m256 widen(BFloat16 /*type*/, const void* from) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16_bytes(from)), 16));
}

}  // namespace blockscale::cpu::avx2
