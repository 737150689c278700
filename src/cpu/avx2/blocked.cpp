// For each stretch of K, a tile decodes its rows of a, which stay in L2. Then it decodes b one panel at a time, which
// stays in L1, and sweeps the rows of a past it.
#ifdef __x86_64__
#include <memory>

#include "cpu/avx2/decode.hpp"
#include "cpu/avx2/micro_kernel.hpp"

namespace blockscale::cpu::avx2 {
namespace {

static_assert(kDepth % kStep == 0);

/// Rows of b that are transposed together.
constexpr int kQuad = 4;

struct alignas(64) Scratch {
  std::array<float, std::size_t{kBlockedTile.rows} * kDepth> rows;
  std::array<float, std::size_t{kLanes} * kDepth> weights;
  std::array<float, std::size_t{kDepth} * kPanel> panel;
};

/// Four values of a row, and four of the row kQuad below it.
BLOCKSCALE_AVX2 __m256 load_quads(const float* from) {
  return _mm256_set_m128(_mm_load_ps(from + std::ptrdiff_t{kQuad} * kDepth), _mm_load_ps(from));
}

/// From from[row * kDepth + k] to to[k * kPanel + row], for kLanes rows.
BLOCKSCALE_AVX2 void transpose(const float* from, int depth, float* to) {
  for (std::int64_t k = 0; k < depth; k += kQuad) {
    const __m256 r0 = load_quads(from + k);
    const __m256 r1 = load_quads(from + k + kDepth);
    const __m256 r2 = load_quads(from + k + 2 * kDepth);
    const __m256 r3 = load_quads(from + k + 3 * kDepth);
    const Run upper{_mm256_unpacklo_ps(r0, r1), _mm256_unpackhi_ps(r0, r1)};
    const Run lower{_mm256_unpacklo_ps(r2, r3), _mm256_unpackhi_ps(r2, r3)};
    _mm256_store_ps(to + k * kPanel, _mm256_shuffle_ps(upper.low, lower.low, 0x44));
    _mm256_store_ps(to + (k + 1) * kPanel, _mm256_shuffle_ps(upper.low, lower.low, 0xEE));
    _mm256_store_ps(to + (k + 2) * kPanel, _mm256_shuffle_ps(upper.high, lower.high, 0x44));
    _mm256_store_ps(to + (k + 3) * kPanel, _mm256_shuffle_ps(upper.high, lower.high, 0xEE));
  }
}

/// Past b's last row the panel holds old values, whose sums are not stored.
void decode_panel(const Stretch& b, std::int64_t first_row, Scratch& scratch) {
  for (int half = 0; half < kPanel && first_row + half < b.matrix.rows; half += kLanes) {
    const auto rows = static_cast<int>(std::min<std::int64_t>(kLanes, b.matrix.rows - first_row - half));
    decode_rows(b, first_row + half, rows, scratch.weights.data(), kDepth);
    transpose(scratch.weights.data(), b.length, &scratch.panel[half]);
  }
}

}  // namespace

void add_blocked(const Tile& tile, float* sums) {
  thread_local const auto owner = std::make_unique<Scratch>();
  Scratch& scratch = *owner;
  const Product& product = tile.product;
  for (std::int64_t k = 0; k < product.a.cols; k += kDepth) {
    const Stretch b(product.b, k, kDepth);
    decode_rows({product.a, k, kDepth}, tile.first_row, tile.rows, scratch.rows.data(), kDepth);
    for (int column = 0; column < tile.columns; column += kPanel) {
      decode_panel(b, tile.first_column + column, scratch);
      for (std::int64_t r = 0; r < tile.rows; r += kMicroRows) {
        kMicroKernels[std::min<std::int64_t>(kMicroRows, tile.rows - r) - 1](
            &scratch.rows[r * kDepth], scratch.panel.data(), b.length, sums + r * kSumStride + column);
      }
    }
  }
}

}  // namespace blockscale::cpu::avx2
#endif
