// The epilogue, eight columns at a time. It must round exactly as format/epilogue.hpp does.
#ifdef __x86_64__
#include <array>

#include "cpu/avx2/kernels.hpp"
#include "cpu/avx2/simd.hpp"

namespace blockscale::cpu::avx2 {
namespace {

constexpr int kHalfNan = 0x7FFF;  // in both 16-bit types

BLOCKSCALE_AVX2 __m128i pack(__m256i lanes) {
  return _mm_packs_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
}

BLOCKSCALE_AVX2 __m128i with_nans(__m128i narrowed, __m256 x) {
  const __m128i nans = pack(_mm256_castps_si256(_mm256_cmp_ps(x, x, _CMP_UNORD_Q)));
  return _mm_blendv_epi8(narrowed, _mm_set1_epi16(kHalfNan), nans);
}

BLOCKSCALE_AVX2 __m256i narrow(Float32 /*type*/, __m256 x) { return _mm256_castps_si256(x); }

BLOCKSCALE_AVX2 __m128i narrow(Float16 /*type*/, __m256 x) {
  return with_nans(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT), x);
}

BLOCKSCALE_AVX2 __m128i narrow(BFloat16 /*type*/, __m256 x) {
  const __m256i bits = _mm256_castps_si256(x);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd);
  return with_nans(pack(_mm256_srai_epi32(rounded, 16)), x);
}

template <class Out>
BLOCKSCALE_AVX2 void store_as(Out type, const Tile& tile, const float* sums) {
  const Epilogue epilogue = tile.product.epilogue;
  alignas(32) std::array<float, kBlockedTile.columns> factors;
  alignas(32) std::array<float, kBlockedTile.columns> biases;
  for (int c = 0; c < tile.columns; ++c) {
    const ColumnTerms column = epilogue.column(tile.first_column + c);
    factors[c] = column.factor;
    biases[c] = column.bias;
  }
  for (int r = 0; r < tile.rows; ++r, sums += kSumStride) {
    const RowTerms row = epilogue.row(tile.first_row + r);
    auto* out = static_cast<Out::Bits*>(epilogue.out) + (tile.first_row + r) * epilogue.stride + tile.first_column;
    int c = 0;
    for (; c + kLanes <= tile.columns; c += kLanes) {
      const __m256 factor = _mm256_mul_ps(_mm256_load_ps(&factors[c]), _mm256_set1_ps(row.factor));
      auto bits =
          narrow(type, _mm256_add_ps(_mm256_mul_ps(_mm256_load_ps(sums + c), factor), _mm256_load_ps(&biases[c])));
      if (epilogue.row_scale.data != nullptr) {
        bits = narrow(type, _mm256_mul_ps(widen(type, &bits), _mm256_set1_ps(row.scale)));
      }
      std::memcpy(out + c, &bits, sizeof(bits));
    }
    for (; c < tile.columns; ++c) out[c] = epilogue.finish<Out>(sums[c], {factors[c], biases[c]}, row);
  }
}

}  // namespace

void store_sums(const Tile& tile, const float* sums) {
  with_dtype(tile.product.epilogue.dtype, [&](auto type) { store_as(type, tile, sums); });
}

}  // namespace blockscale::cpu::avx2
#endif
