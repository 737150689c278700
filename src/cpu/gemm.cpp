// Chooses each product's kernel and the size of its tiles.
#include "cpu/cpu.hpp"

#ifdef __x86_64__
#include <cpuid.h>

#include <memory>

#include "cpu/avx2/kernels.hpp"
#include "cpu/endings.hpp"
#include "cpu/overflow.hpp"
#include "cpu/parallel.hpp"

namespace blockscale::cpu {
namespace {

// Work is counted in multiplications.
constexpr double kDecodeWork = 4;           // of one weight
constexpr double kLeastTileWork = 1 << 18;  // less does not repay waking a thread
constexpr int kTilesPerThread = 4;          // so that the threads end together

struct alignas(64) Sums {
  std::array<float, std::size_t{avx2::kBlockedTile.rows} * avx2::kSumStride> values;
};

double work_of(const Product& product, TileSize size) {
  return (size.rows + kDecodeWork) * size.columns * product.a.cols;
}

/// The work that a tile should not exceed, if all threads are to be busy.
double fair_share(std::span<const Product> products) {
  double work = 0;
  for (const Product& product : products) work += work_of(product, {product.a.rows, product.b.rows});
  const int threads = thread_count();
  return threads == 1 ? work : std::max(work / (threads * kTilesPerThread), kLeastTileWork);
}

/// Halves the longer side, as that repeats the least decoding. The streaming kernel's rows are never cut, because its
/// order of summation depends on their number.
TileSize tile_size(const Product& product, double share) {
  const int step = product.epilogue.ending == Ending::quantized ? Mx<E4M3>::kBlock : avx2::kPanel;
  TileSize size{std::min(product.a.rows, avx2::kBlockedTile.rows),
                std::min(round_up(product.b.rows, step), avx2::kBlockedTile.columns)};
  static_assert(avx2::kStreamingRows <= avx2::kPanel && avx2::kPanel == kRunLength);
  while (work_of(product, size) > share && std::max(size.rows, size.columns) > step) {
    if (size.rows > size.columns) {
      size.rows = ceil_div(size.rows, 2);
    } else {
      size.columns = round_up(size.columns / 2, step);
    }
  }
  return size;
}

void find_sums(const Tile& tile, float* sums, bool batch_invariant) {
  for (std::int64_t r = 0; r < tile.rows; ++r) {
    std::fill_n(sums + r * avx2::kSumStride, round_up(tile.columns, avx2::kPanel), 0.0F);
  }
  if (tile.product.a.rows <= avx2::kStreamingRows && !batch_invariant) {
    avx2::add_streaming(tile, sums);
  } else {
    avx2::add_blocked(tile, sums);
  }
  redo_overflows(tile, sums, avx2::kSumStride);
}

void compute(const Tile& tile, bool batch_invariant) {
  thread_local const auto owner = std::make_unique<Sums>();
  float* const sums = owner->values.data();
  for_each_part(tile, [&](const Tile& part, int first) { find_sums(part, sums + first, batch_invariant); });
  if (tile.product.epilogue.ending == Ending::plain) {
    avx2::store_sums(tile, sums);
  } else {
    store_runs(tile, sums, avx2::kSumStride);
  }
}

/// Not every compiler's __builtin_cpu_supports knows it.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

}  // namespace

bool has_avx2() {
  static const bool has = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  return has;
}

void gemm(std::span<const Product> products, const GemmOptions& options, std::span<const int> first_rows) {
  if (!has_avx2()) return reference_gemm(products, first_rows);
  const double share = fair_share(products);
  for_each_tile(
      products, first_rows, [&](const Product& product) { return tile_size(product, share); },
      [&](const Tile& tile) { compute(tile, options.batch_invariant); });
}

}  // namespace blockscale::cpu

#else

namespace blockscale::cpu {

bool has_avx2() { return false; }

void gemm(std::span<const Product> products, const GemmOptions& /*options*/, std::span<const int> first_rows) {
  reference_gemm(products, first_rows);
}

}  // namespace blockscale::cpu

#endif
