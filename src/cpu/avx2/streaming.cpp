// For each stretch of K, a tile decodes its few rows of a, which stay in L1, and the rows of b stream past them.
#ifdef __x86_64__
#include <utility>

#include "cpu/avx2/dot.hpp"

namespace blockscale::cpu::avx2 {
namespace {

/// How far ahead codes are asked for: about what is decoded while memory answers.
constexpr int kPrefetchBytes = 2048;

template <int Rows, class Row>
BLOCKSCALE_AVX2 void sweep(const Tile& tile, Stretch stretch, const float* values, float* sums) {
  const Matrix b = tile.product.b;
  const int ahead = ceil_div(kPrefetchBytes, stretch.length / 8 * Row::kBits);
  for (int c = 0; c < tile.columns; ++c) {
    const std::int64_t row = tile.first_column + c;
    const std::int64_t later = std::min<std::int64_t>(row + ahead, b.rows - 1);
    if (b.scales != nullptr) __builtin_prefetch(b.scale_at(later, stretch.first));
    dot<Rows>(values, Row(b, row, stretch.first), b.code_at(later, stretch.first), stretch.length, sums + c);
  }
}

template <class Row, int... Index>
constexpr auto sweeps_by_rows(std::integer_sequence<int, Index...> /*rows_less_one*/) {
  return std::array{sweep<Index + 1, Row>...};
}

}  // namespace

void add_streaming(const Tile& tile, float* sums) {
  const Product& product = tile.product;
  const auto sweep_columns = with_reader(product.b, [&]<class Row>(std::type_identity<Row>) {
    return sweeps_by_rows<Row>(std::make_integer_sequence<int, kStreamingTile.rows>{})[tile.rows - 1];
  });
  const int depth = streaming_depth(tile.rows);
  alignas(64) std::array<float, kHeldValues> values;
  for (std::int64_t k = 0; k < product.a.cols; k += depth) {
    const Stretch stretch{k, static_cast<int>(std::min<std::int64_t>(depth, product.a.cols - k))};
    decode_rows(product.a, tile.first_row, tile.rows, stretch, values.data(), depth);
    for (int r = 0; r < tile.rows; ++r) {
      for (int i = 0; i < nibble_columns(product.b.bits, stretch.length); i += Nibbles::kCodes) {
        Nibbles::reorder(&values[r * depth + i]);
      }
    }
    sweep_columns(tile, stretch, values.data(), sums);
  }
}

}  // namespace blockscale::cpu::avx2
#endif
