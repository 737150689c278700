// The steps before and after the products of a layer of experts. A slot is one of a token's choices of an expert, and
// slots are numbered token by token. The products have a row for each slot whose expert exists.
#pragma once

#include "format/divisor.hpp"
#include "format/item.hpp"
#include "format/values.hpp"

namespace blockscale {

inline constexpr std::int32_t kNoRow = -1;

/// Gives the slots their rows: expert by expert, and within an expert in order.
struct SlotSort {
  IndexView ids;
  std::int32_t slots;
  std::int32_t top_k;
  Divisor by_top_k;
  std::int32_t experts;
  std::int32_t* ends;     ///< Of each expert's rows.
  std::int32_t* sources;  ///< The token of each row.
  std::int32_t* rows;     ///< The row of each slot, or kNoRow.

  /// Where a slot's id lies, in items.
  [[nodiscard]] BLOCKSCALE_INLINE std::int64_t id_offset(int slot) const {
    return slot + by_top_k.divide(slot) * (ids.stride - top_k);
  }

  [[nodiscard]] BLOCKSCALE_INLINE bool is_expert(std::uint64_t id) const {
    return id < static_cast<std::uint32_t>(experts);
  }

  BLOCKSCALE_INLINE void place(int slot, int row) const {
    sources[row] = static_cast<std::int32_t>(by_top_k.divide(slot));
    rows[slot] = row;
  }
};

/// Sums each token's results, times their weights, in the order of its slots.
struct SlotCombine {
  static constexpr int kWidth = 8;  ///< The columns of a piece.

  const std::int32_t* rows;  ///< Of each slot.
  const void* results;       ///< As wide as the output, with no gaps, and aligned to a piece.
  DType dtype;               ///< Of the results.
  std::int32_t top_k;
  DenseView weights;
  DenseOutput out;

  /// Writes the piece that starts at a column. It asks for `Depth` slots' results before it uses any.
  /// It reads no result, and writes nothing, until it has called `await`.
  template <class Result, class Weight, int Depth, class Await>
  BLOCKSCALE_INLINE void write_piece(std::int64_t token, int col, Await await) const {
    struct alignas(kWidth * sizeof(typename Result::Bits)) Piece {
      std::array<typename Result::Bits, kWidth> bits;
    };
    const std::int32_t* const own_rows = rows + token * top_k;
    const auto* const own_weights = row_of<const typename Weight::Bits>(weights, token);
    const auto* const column = static_cast<const Result::Bits*>(results) + col;
    std::array<float, kWidth> sums{};
    for (int first = 0; first < std::max(top_k, 1); first += Depth) {
      std::array<std::int32_t, Depth> found;
      std::array<typename Weight::Bits, Depth> factors{};
      std::array<Piece, Depth> pieces{};
#pragma unroll
      for (int j = 0; j < Depth; ++j) {
        found[j] = first + j < top_k ? own_rows[first + j] : kNoRow;
        if (first + j < top_k) factors[j] = own_weights[first + j];
      }
      await();
#pragma unroll
      for (int j = 0; j < Depth; ++j) {
        if (found[j] != kNoRow) pieces[j] = *reinterpret_cast<const Piece*>(column + found[j] * out.shape.cols);
      }
#pragma unroll
      for (int j = 0; j < Depth; ++j) {
        const float factor = found[j] != kNoRow ? Weight::widen(factors[j]) : 0.0F;
        for (int i = 0; i < kWidth; ++i) sums[i] += factor * Result::widen(pieces[j].bits[i]);
      }
    }
    with_dtype(out.dtype, [&]<class Out>(Out) {
      std::array<typename Out::Bits, kWidth> rounded;
      for (int i = 0; i < kWidth; ++i) rounded[i] = Out::narrow(sums[i]);
      store_item(row_of<typename Out::Bits>(out, token) + col, rounded);
    });
  }
};

}  // namespace blockscale
