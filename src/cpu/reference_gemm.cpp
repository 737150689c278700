// The product as its definition reads.
#include <vector>

#include "cpu/cpu.hpp"
#include "cpu/tiles.hpp"

namespace blockscale::cpu {
namespace {

constexpr int kTile = 32;

std::vector<BlockValues> decode_rows(const QuantizedView& q, std::int64_t first, int rows, std::int64_t block) {
  std::vector<BlockValues> values(rows);
  for (int r = 0; r < rows; ++r) values[r] = decode_block(q, 0, first + r, block);
  return values;
}

void compute(const Tile& tile) {
  std::array<float, std::size_t{kTile} * kTile> sums{};
  for (std::int64_t block = 0; block < tile.group.a.shape.cols / Nvfp4::kBlock; ++block) {
    const auto a = decode_rows(tile.group.a, tile.first_row, tile.rows, block);
    const auto b = decode_rows(tile.group.b, tile.first_column, tile.columns, block);
    for (int r = 0; r < tile.rows; ++r) {
      for (int c = 0; c < tile.columns; ++c) {
        for (int i = 0; i < Nvfp4::kBlock; ++i) sums[r * kTile + c] += a[r][i] * b[c][i];
      }
    }
  }
  store_tile(tile, sums.data(), kTile);
}

}  // namespace

void reference_gemm(std::span<const Group> groups) { for_each_tile(groups, kTile, kTile, compute); }

}  // namespace blockscale::cpu
