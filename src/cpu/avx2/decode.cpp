#ifdef __x86_64__
#include "cpu/avx2/decode.hpp"

#include "cpu/avx2/rows.hpp"

namespace blockscale::cpu::avx2 {
namespace {

template <class Row>
BLOCKSCALE_AVX2 void decode_codes(const Row row, std::size_t length, float* to) {
  for (std::size_t k = 0; k < length; k += Row::kBlock) {
    const __m256 factor = row.factor(k);
    for (std::size_t i = 0; i < Row::block_length(k, length); i += kRun) {
      const Run run = row.run(k + i, factor);
      _mm256_store_ps(to + k + i, run.low);
      _mm256_store_ps(to + k + i + kLanes, run.high);
    }
  }
}

template <class Type>
BLOCKSCALE_AVX2 void widen_values(Type type, const std::uint8_t* from, std::size_t length, float* to) {
  for (std::size_t k = 0; k < length; k += kLanes) {
    _mm256_store_ps(to + k, widen(type, from + k * sizeof(typename Type::Bits)));
  }
}

}  // namespace

void decode_rows(const Matrix& matrix, std::int64_t first_row, int rows, Stretch stretch, float* to, int stride) {
  if (is_dense(matrix.kind)) {
    const auto dtype = static_cast<DType>(static_cast<int>(matrix.kind) - static_cast<int>(Kind::float32));
    with_dtype(dtype, [&](auto type) {
      for (std::int64_t r = 0; r < rows; ++r) {
        widen_values(type, matrix.code_at(first_row + r, stretch.first), stretch.length, to + r * stride);
      }
    });
    return;
  }
  with_reader(matrix, [&]<class Row>(std::type_identity<Row>) {
    for (std::int64_t r = 0; r < rows; ++r) {
      decode_codes(Row(matrix, first_row + r, stretch.first), stretch.length, to + r * stride);
    }
  });
}

}  // namespace blockscale::cpu::avx2
#endif
