// The product as its definition reads. FP64 holds every element with its scale, which FP32 does not.
#include <vector>

#include "cpu/cpu.hpp"
#include "cpu/tiles.hpp"

namespace blockscale::cpu {
namespace {

constexpr int kTile = 32;

void compute(const Tile& tile) {
  const Product& product = tile.product;
  std::array<double, std::size_t{kTile} * kTile> sums{};
  for (int k = 0; k < product.a.cols; ++k) {
    std::array<double, kTile> weights{};
    for (int c = 0; c < tile.columns; ++c) weights[c] = product.b.value(tile.first_column + c, k);
    for (int r = 0; r < tile.rows; ++r) {
      const double value = product.a.value(tile.first_row + r, k);
      for (int c = 0; c < kTile; ++c) sums[r * kTile + c] += value * weights[c];
    }
  }
  const std::vector<float> rounded(sums.begin(), sums.end());
  store_tile(tile, rounded.data(), kTile);
}

}  // namespace

void reference_gemm(std::span<const Product> products) { for_each_tile(products, kTile, kTile, compute); }

}  // namespace blockscale::cpu
