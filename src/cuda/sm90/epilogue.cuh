// Scales a tile's sums, rounds them and stores them.
#pragma once

#include "cuda/common/decoders.cuh"
#include "cuda/sm90/staging.cuh"
#include "cuda/sm90/terms.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace blockscale::cuda::sm90 {

/// Stores two adjacent elements, or the first alone.
template <class Bits>
__device__ __forceinline__ void store_pair(Bits* to, std::array<Bits, 2> pair, bool paired, bool both) {
  if (paired) {
    ptx::store_if(true, to, bits_as<std::conditional_t<sizeof(Bits) == 4, uint2, std::uint32_t>>(pair));
  } else {
    to[0] = pair[0];
    if (both) to[1] = pair[1];
  }
}

/// One thread's part in storing a tile: two adjacent columns of the output, for two tokens of each octet.
class TileStore {
 public:
  __device__ TileStore(const Tile& tile, const HeldTerms& held, const Staging<false>& staging, unsigned thread)
      : group_(tile.group),
        epilogue_(group_.product.epilogue),
        out_(is_staged(tile) ? staging.start() : tile.epilogue().out),
        token_terms_(tile),
        owned_(thread),
        columns_{{{held.alpha() * held.own_scale(0), held.bias(0, epilogue_.bias)},
                  {held.alpha() * held.own_scale(1), held.bias(1, epilogue_.bias)}}},
        first_row_{held.first_other_scale(), 1.0F},
        shortfall_(shortfall(group_.product.a.kind) * shortfall(group_.product.b.kind)),
        token_(first_owned_token(thread)),
        stride_(is_staged(tile) ? staging.stride : epilogue_.stride),
        start_(is_staged(tile) ? staging.place(token_, owned_.even)
                               : (tile.tokens.first + token_) * stride_ + tile.weights.first + owned_.even),
        columns_left_(tile.weights.count - static_cast<int>(owned_.even)),
        tokens_skipped_(tile.skipped - token_),
        tokens_left_(columns_left_ > 0 ? tile.tokens.count - token_ : 0) {}

  /// Leaves nothing but their rounding.
  template <int Tokens>
  __device__ __forceinline__ void scale(Sums<Tokens>& sums) const {
    std::array<ColumnTerms, 2> columns = columns_;
    for (ColumnTerms& column : columns) column.factor *= shortfall_;
    if (group_.uniform) {
#pragma unroll
      for (int i = 0; i < Tokens / 2; ++i) sums[i] *= columns[i / 2 % 2].factor * first_row_.factor;
    } else {
      std::array<RowTerms, 2> rows;
#pragma unroll
      for (int i = 0; i < Tokens / 2; ++i) {
        if (i % 4 == 0) rows = token_terms_.of<RowTerms>(token_ + 2 * i);
        sums[i] *= columns[i / 2 % 2].factor * rows[i % 2].factor;
        wgmma::pin(sums[i]);  // or both branches would share the multiplication, and hold all its factors
      }
    }
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) sums[i] += columns[i / 2 % 2].bias;
  }

  /// For any output.
  template <class Out>
  __device__ __forceinline__ void general(int octet, const Sums<kOctet>& sums) const {
    std::array<RowTerms, 2> rows{first_row_, first_row_};
    token_terms_.read(token_ + octet * kOctet, rows);
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      if (octet * kOctet + t >= tokens_left_) return;
      if (octet * kOctet + t < tokens_skipped_) continue;
      std::array pair{epilogue_.finish<Out>(sums[t] * shortfall_, columns_[0], rows[t]),
                      epilogue_.finish<Out>(sums[2 + t] * shortfall_, columns_[1], rows[t])};
      if (owned_.swapped != 0) pair = {pair[1], pair[0]};
      store_pair(static_cast<Out::Bits*>(out_) + start_ + (octet * kOctet + t) * stride_, pair, group_.paired,
                 columns_left_ > 1);
    }
  }

 private:
  const GroupParams& group_;
  const Epilogue& epilogue_;
  void* out_;
  TokenTerms token_terms_;
  OwnedRows owned_;
  std::array<ColumnTerms, 2> columns_;
  RowTerms first_row_;
  float shortfall_;
  int token_;
  std::int64_t stride_;
  std::int64_t start_;
  int columns_left_;
  int tokens_skipped_;
  int tokens_left_;
};

/// The same where a and b are exchanged: two rows of the output, and two adjacent columns of each octet.
class ExchangedTileStore {
 public:
  __device__ ExchangedTileStore(const Tile& tile, const HeldTerms& held, const Staging<true>& staging, unsigned thread)
      : group_(tile.group),
        epilogue_(group_.product.epilogue),
        token_terms_(tile),
        first_column_{held.alpha() * held.first_other_scale(), -0.0F},
        column_(first_owned_token(thread)),
        columns_(tile.tokens.count) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = tile.weights.first + static_cast<int>(natural_row(thread, i));
      present_[i] = row < tile.weights.first + tile.weights.count;
      rows_[i] = {held.own_scale(i), present_[i] ? tile.epilogue().row_scale[row] : 1.0F};
      const int bytes = element_bytes(epilogue_.dtype);
      starts_[i] =
          is_staged(tile)
              ? static_cast<std::byte*>(staging.start()) + staging.place(natural_row(thread, i), 0) * bytes
              : static_cast<std::byte*>(tile.epilogue().out) + (row * epilogue_.stride + tile.tokens.first) * bytes;
    }
  }

  template <int Columns>
  __device__ __forceinline__ void scale(Sums<Columns>& sums) const {
    std::array<ColumnTerms, 2> columns;
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) {
      if (i % 4 == 0) columns = token_terms_.of<ColumnTerms>(column_ + 2 * i);
      sums[i] = Epilogue::scaled(sums[i], columns[i % 2], rows_[i / 2 % 2].factor);
    }
  }

  template <class Out>
  __device__ __forceinline__ void general(int octet, const Sums<kOctet>& sums) const {
    const int column = octet * kOctet + column_;
    std::array<ColumnTerms, 2> columns{first_column_, first_column_};
    token_terms_.read(column, columns);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!present_[i] || column >= columns_) return;
      store_pair(reinterpret_cast<Out::Bits*>(starts_[i]) + column,
                 {epilogue_.finish<Out>(sums[2 * i], columns[0], rows_[i]),
                  epilogue_.finish<Out>(sums[2 * i + 1], columns[1], rows_[i])},
                 group_.paired, column + 1 < columns_);
    }
  }

 private:
  const GroupParams& group_;
  const Epilogue& epilogue_;
  TokenTerms token_terms_;
  ColumnTerms first_column_;
  int column_;
  int columns_;
  std::array<bool, 2> present_;
  std::array<RowTerms, 2> rows_;
  std::array<std::byte*, 2> starts_;
};

template <Scheme S>
using StoreOf = std::conditional_t<plan::is_fp8_pair(S), ExchangedTileStore, TileStore>;

}  // namespace blockscale::cuda::sm90
