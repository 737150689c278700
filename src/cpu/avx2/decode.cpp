#ifdef __x86_64__
#include "cpu/avx2/decode.hpp"

#include "cpu/avx2/kernels.hpp"
#include "cpu/avx2/rows.hpp"

namespace blockscale::cpu::avx2 {
namespace {

/// Codes are asked for a panel ahead. Unquantized rows are longer, and as many would not stay in L1.
constexpr int kValueRowsAhead = 4;

/// The stretches of successive rows are too far apart for the hardware to foresee.
/// It must be inlined: GCC drops a call to a function that only prefetches.
[[gnu::always_inline]] inline void prefetch_row(const Stretch& stretch, std::int64_t row) {
  if (row >= stretch.matrix.rows) return;
  const int bytes = stretch.length / 8 * stretch.matrix.bits;
  for (int offset = 0; offset < bytes; offset += kLineBytes) __builtin_prefetch(stretch.codes(row) + offset);
  __builtin_prefetch(stretch.codes(row) + bytes - 1);
  if (stretch.matrix.scales != nullptr) __builtin_prefetch(stretch.scales(row));
}

struct Writer {
  float* to;

  BLOCKSCALE_AVX2 void take(std::size_t k, const Run& run) const {
    _mm256_store_ps(to + k, run.low);
    _mm256_store_ps(to + k + kLanes, run.high);
  }
};

template <class Row>
[[gnu::flatten]] BLOCKSCALE_AVX2 void decode_codes(const Stretch stretch, std::int64_t first_row, int rows, float* to,
                                                   int stride) {
  const std::size_t length = stretch.length;
  for (std::int64_t r = 0; r < rows; ++r) {
    prefetch_row(stretch, first_row + r + kPanel);
    Row row(stretch, first_row + r);
    const Writer writer{to + r * stride};
    std::size_t k = 0;
    for (; k + kStep <= length; k += kStep, row.step()) row.read_step(k, writer);
    row.read_rest(k, length, writer);
  }
}

template <class Type>
BLOCKSCALE_AVX2 void widen_values(Type type, const std::uint8_t* from, std::size_t length, float* to) {
  for (std::size_t k = 0; k < length; k += kLanes) {
    _mm256_store_ps(to + k, widen(type, from + k * sizeof(typename Type::Bits)));
  }
}

}  // namespace

void decode_rows(const Stretch& stretch, std::int64_t first_row, int rows, float* to, int stride) {
  const Matrix& matrix = stretch.matrix;
  if (is_dense(matrix.kind)) {
    const auto dtype = static_cast<DType>(static_cast<int>(matrix.kind) - static_cast<int>(Kind::float32));
    with_dtype(dtype, [&](auto type) {
      for (std::int64_t r = 0; r < rows; ++r) {
        prefetch_row(stretch, first_row + r + kValueRowsAhead);
        widen_values(type, stretch.codes(first_row + r), stretch.length, to + r * stride);
      }
    });
    return;
  }
  with_reader(matrix,
              [&]<class Row>(std::type_identity<Row>) { decode_codes<Row>(stretch, first_row, rows, to, stride); });
}

}  // namespace blockscale::cpu::avx2
#endif
