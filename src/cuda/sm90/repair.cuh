// The elements of a stored tile that BF16 could not give exactly.
#pragma once

#include "cuda/common/repair.cuh"
#include "cuda/common/rounding.cuh"
#include "cuda/sm90/staging.cuh"

namespace blockscale::cuda::sm90 {

/// A strain that stands for converted tokens of which BF16 may not hold one.
inline constexpr std::uint32_t kUnfitTokens = 0x100;

/// Warps repair what their block stored of a tile, if it has cause to. Two share each 32 columns, and take turns.
template <bool Converts>
__device__ __forceinline__ void repair_tile(const Tile& tile, bool strained, bool all_tokens) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  const std::uint8_t* const flags = tile.flags();
  const auto warp = static_cast<int>(multiplier_thread() / 32);
  const Rows columns{tile.weights.first + warp / 2 * 32, min(32, tile.weights.count - warp / 2 * 32)};
  if (__any_sync(~0U, strained || tile.own_flags() != 0) == 0 || columns.count <= 0) return;
  const Product product{tile.a(), tile.b(), tile.epilogue()};
  std::uint32_t unfit = unfit_rows(product, columns);
  if (all_tokens || (unfit != 0 && is_staged(tile))) unfit = ~0U;  // there their neighbours' sums are gone
#pragma unroll 1
  for (int t = tile.skipped + warp % 2; t < tile.tokens.count; t += 2) {
    const std::uint32_t chosen = flags != nullptr && flags[t] != 0 ? ~0U : unfit;
    if (chosen == 0 || t / kOctet % tile.params.cluster != static_cast<int>(ptx::block_in_cluster())) continue;
    const int m = tile.tokens.first + t;
    const int source = tile.params.experts.source_of(m);
    const float sum = sum_again(product, columns, chosen, 0, [&](int k) {
      if (Converts && tile.params.quantizes != Quantizes::nothing)
        return quantized_value(tile.params.quantizing, product.a, source, k);
      return product.a.value(source, k);
    });
    // Opaque, or all that any ending needs would be held in registers throughout.
    const Epilogue epilogue = part_of(tile.params.groups[ptx::opaque(tile.group_index)].product.epilogue,
                                      tile.params.experts.epilogue, tile.expert);
    store_columns(epilogue, m, columns.first, lane < columns.count && (chosen >> lane & 1) != 0, sum,
                  epilogue.column(columns.first + min(lane, columns.count - 1)), epilogue.row(m));
  }
}

}  // namespace blockscale::cuda::sm90
