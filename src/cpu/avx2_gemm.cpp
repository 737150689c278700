// The cache-blocked AVX2 kernel. Operands are decoded to FP32 a piece at a time, and never as a whole.
//
// For each stretch of K, a tile decodes its rows of a (they stay in L2). Then, 16 rows of b at a time, it decodes a
// panel (which stays in L1) and sweeps the rows of a past it. Every sum runs along K in order, as the reference's does.
#include "cpu/cpu.hpp"

#ifdef __x86_64__
#include <immintrin.h>

#include <memory>

#include "cpu/tiles.hpp"

#define BLOCKSCALE_AVX2 [[gnu::target("avx2,fma")]]

namespace blockscale::cpu {
namespace {

constexpr int kLanes = 8;
constexpr int kMicroRows = 6;  // 12 sums, 2 weights and a broadcast fill the 16 registers
constexpr int kPanel = 2 * kLanes;
constexpr int kDepthBlocks = 16;
constexpr int kDepth = kDepthBlocks * Nvfp4::kBlock;
constexpr int kTileRows = 252;
constexpr int kTileColumns = 256;
constexpr int kSumStride = kTileColumns + kPanel;  // not a power of two, so that rows fall in different cache sets

struct alignas(64) Scratch {
  std::array<float, std::size_t{kTileRows} * kDepth> rows;
  std::array<float, std::size_t{kDepth} * kPanel> panel;
  std::array<float, std::size_t{kTileRows} * kSumStride> sums;
};

const std::array<float, 256> kScaleValues = []() noexcept {
  std::array<float, 256> values{};
  for (std::uint32_t code = 0; code < values.size(); ++code) values[code] = E4M3::decode(code);
  return values;
}();

/// The value of the code in each lane's lowest four bits.
BLOCKSCALE_AVX2 __m256 decode_lanes(__m256i codes) {
  // Shifting a code to the top leaves its sign in place; the table cancels the three bits that come with it.
  const __m256i magnitudes = _mm256_castps_si256(_mm256_setr_ps(0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F));
  const __m256i table = _mm256_xor_si256(magnitudes, _mm256_slli_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), 28));
  return _mm256_castsi256_ps(_mm256_xor_si256(_mm256_permutevar8x32_epi32(table, codes), _mm256_slli_epi32(codes, 28)));
}

/// Writes to[row][k].
BLOCKSCALE_AVX2 void decode_rows(const Tile& tile, std::int64_t first_block, int blocks, float* to) {
  const QuantizedView a = tile.group.a;
  const __m256i shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
  for (int r = 0; r < tile.rows; ++r, to += kDepth) {
    const std::uint8_t* codes = row_of(a.codes, tile.first_row + r) + first_block * Nvfp4::kBlockBytes;
    for (std::int64_t block = 0; block < blocks; ++block) {
      const __m256 scale = _mm256_set1_ps(kScaleValues[*scale_of<Nvfp4>(a, tile.first_row + r, first_block + block)]);
      for (std::int64_t word = 2 * block; word < 2 * block + 2; ++word) {
        const __m256i lanes = _mm256_srlv_epi32(_mm256_set1_epi32(load_item<std::int32_t>(codes + 4 * word)), shifts);
        _mm256_store_ps(to + word * kLanes, _mm256_mul_ps(decode_lanes(lanes), scale));
      }
    }
  }
}

/// Writes to[k][row] for 16 rows of b. The codes are transposed while still packed, eight to a lane.
/// Past b's last row it repeats that row, whose sums are not stored.
BLOCKSCALE_AVX2 void decode_panel(const QuantizedView& b, std::int64_t first_row, std::int64_t first_block, int blocks,
                                  float* to) {
  alignas(32) std::array<std::array<std::int32_t, kPanel>, std::size_t{2} * kDepthBlocks> words;
  alignas(32) std::array<std::array<float, kPanel>, kDepthBlocks> scales;
  for (int r = 0; r < kPanel; ++r) {
    const std::int64_t row = std::min(first_row + r, b.shape.rows - 1);
    const std::uint8_t* codes = row_of(b.codes, row) + first_block * Nvfp4::kBlockBytes;
    for (int word = 0; word < 2 * blocks; ++word, codes += 4) words[word][r] = load_item<std::int32_t>(codes);
    for (int block = 0; block < blocks; ++block)
      scales[block][r] = kScaleValues[*scale_of<Nvfp4>(b, row, first_block + block)];
  }
  for (std::int64_t word = 0; word < std::int64_t{2} * blocks; ++word) {
    for (int half = 0; half < kPanel; half += kLanes) {
      __m256i lanes = _mm256_load_si256(reinterpret_cast<const __m256i*>(&words[word][half]));
      const __m256 scale = _mm256_load_ps(&scales[word / 2][half]);
      for (int i = 0; i < 8; ++i, lanes = _mm256_srli_epi32(lanes, E2M1::kBits)) {
        _mm256_store_ps(to + (word * 8 + i) * kPanel + half, _mm256_mul_ps(decode_lanes(lanes), scale));
      }
    }
  }
}

/// Asks for the next panel's codes, which are too far apart for the hardware to foresee.
void prefetch_panel(const QuantizedView& b, std::int64_t first_row, std::int64_t first_block) {
  for (std::int64_t row = first_row; row < std::min(first_row + kPanel, b.shape.rows); ++row) {
    const std::uint8_t* codes = row_of(b.codes, row) + first_block * Nvfp4::kBlockBytes;
    for (int offset = 0; offset <= kDepthBlocks * Nvfp4::kBlockBytes; offset += 64) __builtin_prefetch(codes + offset);
    __builtin_prefetch(scale_of<Nvfp4>(b, row, first_block));
  }
}

template <int Rows>
BLOCKSCALE_AVX2 void micro_kernel(const float* rows, const float* panel, int depth, float* sums) {
  __m256 held[Rows][2];  // NOLINT(modernize-avoid-c-arrays): std::array drops the vector type's attributes
#pragma GCC unroll 6
  for (std::int64_t r = 0; r < Rows; ++r) {
    held[r][0] = _mm256_load_ps(sums + r * kSumStride);
    held[r][1] = _mm256_load_ps(sums + r * kSumStride + kLanes);
  }
#pragma GCC unroll 4
  for (std::int64_t k = 0; k < depth; ++k) {
    const __m256 left = _mm256_load_ps(panel + k * kPanel);
    const __m256 right = _mm256_load_ps(panel + k * kPanel + kLanes);
#pragma GCC unroll 6
    for (std::int64_t r = 0; r < Rows; ++r) {
      const __m256 value = _mm256_set1_ps(rows[r * kDepth + k]);
      held[r][0] = _mm256_fmadd_ps(value, left, held[r][0]);
      held[r][1] = _mm256_fmadd_ps(value, right, held[r][1]);
    }
  }
#pragma GCC unroll 6
  for (std::int64_t r = 0; r < Rows; ++r) {
    _mm256_store_ps(sums + r * kSumStride, held[r][0]);
    _mm256_store_ps(sums + r * kSumStride + kLanes, held[r][1]);
  }
}

constexpr std::array kMicroKernels{micro_kernel<1>, micro_kernel<2>, micro_kernel<3>,
                                   micro_kernel<4>, micro_kernel<5>, micro_kernel<kMicroRows>};

void compute(const Tile& tile) {
  thread_local const auto scratch = std::make_unique<Scratch>();
  const QuantizedView& b = tile.group.b;
  const std::int64_t all_blocks = b.shape.cols / Nvfp4::kBlock;
  std::fill_n(scratch->sums.begin(), tile.rows * kSumStride, 0.0F);
  for (std::int64_t block = 0; block < all_blocks; block += kDepthBlocks) {
    const auto blocks = static_cast<int>(std::min<std::int64_t>(kDepthBlocks, all_blocks - block));
    decode_rows(tile, block, blocks, scratch->rows.data());
    for (int column = 0; column < tile.columns; column += kPanel) {
      decode_panel(b, tile.first_column + column, block, blocks, scratch->panel.data());
      prefetch_panel(b, tile.first_column + column + kPanel, block);
      for (std::int64_t r = 0; r < tile.rows; r += kMicroRows) {
        kMicroKernels[std::min<std::int64_t>(kMicroRows, tile.rows - r) - 1](
            &scratch->rows[r * kDepth], scratch->panel.data(), blocks * Nvfp4::kBlock,
            &scratch->sums[r * kSumStride + column]);
      }
    }
  }
  store_tile(tile, scratch->sums.data(), kSumStride);
}

}  // namespace

bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

void avx2_gemm(std::span<const Group> groups) { for_each_tile(groups, kTileRows, kTileColumns, compute); }

}  // namespace blockscale::cpu

#else

namespace blockscale::cpu {

bool has_avx2() { return false; }

void avx2_gemm(std::span<const Group> /*groups*/) { throw std::logic_error("AVX2 was chosen on another architecture"); }

}  // namespace blockscale::cpu

#endif
