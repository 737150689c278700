// The product as its definition reads. FP64 holds every element with its scale, which FP32 does not.
#include "cpu/reference_gemm.hpp"

#include "cpu/cpu.hpp"
#include "cpu/endings.hpp"

namespace blockscale::cpu {
namespace {

void compute(const Tile& tile) {
  std::array<float, std::size_t{kReferenceTile} * kReferenceTile> sums{};
  for_each_part(tile, [&](const Tile& part, int first) {
    const ReferenceSums exact = reference_sums(part);
    for (int r = 0; r < part.rows; ++r) {
      for (int c = 0; c < part.columns; ++c) sums[r * kReferenceTile + first + c] = static_cast<float>(exact[r][c]);
    }
  });
  const Epilogue& epilogue = tile.product.epilogue;
  if (epilogue.ending != Ending::plain) return store_runs(tile, sums.data(), kReferenceTile);
  for (int r = 0; r < tile.rows; ++r) {
    for (int c = 0; c < tile.columns; ++c) {
      epilogue.store(tile.first_row + r, tile.first_column + c, sums[r * kReferenceTile + c]);
    }
  }
}

}  // namespace

ReferenceSums reference_sums(const Tile& tile) {
  const Product& product = tile.product;
  ReferenceSums sums{};
  for (int k = 0; k < product.a.cols; ++k) {
    std::array<double, kReferenceTile> weights{};
    for (int c = 0; c < tile.columns; ++c) weights[c] = product.b.value(tile.first_column + c, k);
    for (int r = 0; r < tile.rows; ++r) {
      const double value = product.a.value(tile.first_row + r, k);
      for (int c = 0; c < kReferenceTile; ++c) sums[r][c] += value * weights[c];
    }
  }
  return sums;
}

void reference_gemm(std::span<const Product> products, std::span<const int> first_rows) {
  for_each_tile(products, first_rows, [](const Product&) { return TileSize{kReferenceTile, kReferenceTile}; }, compute);
}

}  // namespace blockscale::cpu
