// For GroupParams::direct: from the registers of a thread's sums to 16-bit results. The tensor cores are idle
// meanwhile, so all that can be is worked out before the sums are made.
#pragma once

#include "cuda/common/decoders.cuh"
#include "cuda/sm90/staging.cuh"
#include "cuda/sm90/terms.cuh"

namespace blockscale::cuda::sm90 {

template <bool Exchanged>
class DirectStore {
 public:
  __device__ DirectStore(const Tile& tile, unsigned thread) {
    const Product& product = tile.group.product;
    const int token = first_owned_token(thread);
    const int row = Exchanged ? static_cast<int>(natural_row(thread, 0)) : token;
    const int column = Exchanged ? token + (is_odd() ? kOctet - 2 : 0) : static_cast<int>(OwnedRows(thread).even);
    const Rows rows = Exchanged ? tile.weights : tile.tokens;
    const Rows columns = Exchanged ? tile.tokens : tile.weights;
    const StagedRows<Exchanged> staged(tile);
    const std::int64_t stride = is_staged(tile) ? staged.stride : product.epilogue.stride;
    const std::int64_t place =
        is_staged(tile) ? staged.place(row, column) : (rows.first + row) * stride + columns.first + column;
    start_ = ptx::opaque_wide((is_staged(tile) ? 0 : bits_as<std::uint64_t>(tile.epilogue().out)) + place * kBytes);
    step_ = static_cast<unsigned>(stride * kBytes);
    const auto flag = [](bool holds, Flag which) { return holds ? 1U << which : 0; };
    rest_ = ptx::opaque(flag(product.epilogue.dtype == DType::float16, kHalf) | flag(row < tile.skipped, kSkipsFirst) |
                        flag(row + 1 < tile.skipped, kSkipsSecond) | flag(OwnedRows(thread).swapped != 0, kSwapped) |
                        max(rows.count - row, 0) << kRowsBit | max(columns.count - column + kSlack, 0) << kColumnsBit |
                        bits_as<unsigned>(shortfall(product.a.kind) * shortfall(product.b.kind)));
  }

  /// For GroupParams::bare: what the sums of each of the thread's weight rows are multiplied by.
  [[nodiscard]] __device__ __forceinline__ std::array<float, 2> factors(const HeldTerms& held) const {
    const float alpha = held.alpha();
    const float other = held.first_other_scale();
    const auto of = [&](float own) {
      return Exchanged ? alpha * other * own : alpha * own * bits_as<float>(rest_ & kFloatInfinity) * other;
    };
    return {of(held.own_scale(0)), of(held.own_scale(1))};
  }

  [[nodiscard]] __device__ bool is_half() const { return __any_sync(~0U, has(kHalf)) != 0; }

  __device__ void stage_at(void* start) { start_ += bits_as<std::uint64_t>(start); }

  /// Only the first octet and the last `Step` of the tokens may be absent.
  template <int Tokens, int Step>
  __device__ __forceinline__ void store(const Sums<Tokens>& sums, std::array<float, 2> factors) const {
    if constexpr (Exchanged) {
      is_half() ? store_exchanged<Tokens, Step, true>(sums, factors)
                : store_exchanged<Tokens, Step, false>(sums, factors);
    } else if (columns_left() > 0) {
#pragma unroll
      for (int first = 0; first < Tokens; first += kOctet) {
#pragma unroll
        for (int t = 0; t < 2; ++t) {
          const std::uint32_t pair = ordered({sums[first / 2 + t], sums[first / 2 + 2 + t]}, factors);
          const bool skipped = first == 0 && has(t == 0 ? kSkipsFirst : kSkipsSecond);
          ptx::store_if(!skipped && (first < Tokens - Step || first + t < rows_left()), row(first + t), pair);
        }
      }
    }
  }

  /// Any one octet.
  __device__ __forceinline__ void store(int octet, float4 sums, std::array<float, 2> factors) const {
    const int first = octet * kOctet;
    if constexpr (Exchanged) {
      const int column = first - (is_odd() ? kOctet - 2 : 0);
      ptx::store_if(rows_left() > 0 && column < columns_left(), row(0) + column * kBytes,
                    round({sums.x * factors[0], sums.y * factors[0]}));
      ptx::store_if(rows_left() > kOctet && column < columns_left(), row(kOctet) + column * kBytes,
                    round({sums.z * factors[1], sums.w * factors[1]}));
    } else {
      ptx::store_if(columns_left() > 0 && first < rows_left(), row(first), ordered({sums.x, sums.z}, factors));
      ptx::store_if(columns_left() > 0 && first + 1 < rows_left(), row(first + 1), ordered({sums.y, sums.w}, factors));
    }
  }

 private:
  static constexpr int kBytes = sizeof(std::uint16_t);

  enum Flag : std::uint8_t { kHalf, kSkipsFirst, kSkipsSecond, kSwapped };
  static constexpr int kRowsBit = 4;
  static constexpr int kColumnsBit = 13;
  static constexpr int kSlack = Exchanged ? kOctet : 0;  ///< There an odd lane also has columns before its first.
  static constexpr unsigned kCountMask = 2 * kMaxTokens - 1;

  __device__ static bool is_odd() { return threadIdx.x % 2 != 0; }

  [[nodiscard]] __device__ bool has(Flag flag) const { return (rest_ >> flag & 1) != 0; }

  // Of the tile's part of the output, from the thread's first result on.
  [[nodiscard]] __device__ int rows_left() const { return static_cast<int>(rest_ >> kRowsBit & kCountMask); }
  [[nodiscard]] __device__ int columns_left() const {
    return static_cast<int>(rest_ >> kColumnsBit & kCountMask) - kSlack;
  }

  /// Neighbouring lanes trade pairs, so that four of them fill a sector.
  template <int Tokens, int Step, bool Half>
  __device__ __forceinline__ void store_exchanged(const Sums<Tokens>& sums, std::array<float, 2> factors) const {
    const std::array to{row(0), row(kOctet)};
#pragma unroll
    for (int first = 0; first < Tokens; first += 2 * kOctet) {
      // Without these branches, ptxas makes most results before it stores the first.
      if (first % (4 * kOctet) == 0 && first > 0 && __all_sync(~0U, first >= columns_left()) != 0) return;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto pair = [&](int at) { return round_pair({sums[at] * factors[i], sums[at + 1] * factors[i]}, Half); };
        const std::uint32_t left = pair(first / 2 + 2 * i);
        const std::uint32_t right = pair(first / 2 + 4 + 2 * i);
        const std::uint32_t traded = __shfl_xor_sync(~0U, is_odd() ? left : right, 1);
        ptx::store_if(i * kOctet < rows_left() && (first < Tokens - Step || first < columns_left()),
                      to[i] + first * kBytes, is_odd() ? uint2{traded, right} : uint2{left, traded});
      }
    }
  }

  [[nodiscard]] __device__ std::uint32_t round(float2 values) const { return round_pair(values, has(kHalf)); }

  /// A token's two results, from the sums of the thread's weight rows.
  [[nodiscard]] __device__ std::uint32_t ordered(float2 sums, std::array<float, 2> factors) const {
    return ptx::permute(round({sums.x * factors[0], sums.y * factors[1]}), 0, has(kSwapped) ? 0x1032 : 0x3210);
  }

  [[nodiscard]] __device__ std::byte* row(unsigned index) const {
    return ptx::advanced(bits_as<std::byte*>(start_), index, step_);
  }

  std::uint64_t start_;  ///< Of the thread's first result.
  unsigned step_;
  unsigned rest_;  ///< Registers are scarce, so flags and counts fill the mantissa of the operands' shortfall.
};

}  // namespace blockscale::cuda::sm90
