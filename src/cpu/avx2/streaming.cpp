// For each stretch of K, a tile decodes its few rows of a, which stay in L1, and the rows of b stream past them.
#ifdef __x86_64__
#include <utility>

#include "cpu/avx2/decode.hpp"
#include "cpu/avx2/dot.hpp"

namespace blockscale::cpu::avx2 {
namespace {

/// How far ahead codes are asked for: about what is decoded while memory answers.
constexpr int kPrefetchBytes = 2048;

template <int Rows, class Row>
[[gnu::flatten]] BLOCKSCALE_AVX2 void sweep(const Tile& tile, const Stretch b, const float* values, float* sums) {
  const int ahead = ceil_div(kPrefetchBytes, b.length / 8 * Row::kBits);
  for (int c = 0; c < tile.columns; ++c) {
    const std::int64_t row = tile.first_column + c;
    const std::int64_t later = std::min<std::int64_t>(row + ahead, b.matrix.rows - 1);
    if (b.matrix.scales != nullptr) __builtin_prefetch(b.scales(later));
    dot<Rows>(values, Row(b, row), b.codes(later), b.length, sums + c);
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
    return sweeps_by_rows<Row>(std::make_integer_sequence<int, kStreamingRows>{})[tile.rows - 1];
  });
  const int depth = streaming_depth(tile.rows);
  alignas(64) std::array<float, kHeldValues> values;
  for (std::int64_t k = 0; k < product.a.cols; k += depth) {
    const Stretch b(product.b, k, depth);
    decode_rows({product.a, k, depth}, tile.first_row, tile.rows, values.data(), depth);
    for (int r = 0; r < tile.rows; ++r) {
      for (int i = 0; i < nibble_columns(product.b.bits, b.length); i += Nibbles::kCodes) {
        Nibbles::reorder(&values[r * depth + i]);
      }
    }
    sweep_columns(tile, b, values.data(), sums);
  }
}

}  // namespace blockscale::cpu::avx2
#endif
