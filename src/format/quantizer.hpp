// NVFP4 quantization and dequantization, a block at a time. The CPU and the GPU run this same code.
// Every operation is a true IEEE one, in the order that the rule's own code has it.
#pragma once

#include <array>
#include <cmath>

#include "blockscale/quantize.hpp"
#include "format/dense.hpp"
#include "format/formats.hpp"
#include "format/item.hpp"
#include "format/scale_layout.hpp"

namespace blockscale {

using BlockValues = std::array<float, Nvfp4::kBlock>;

struct QuantizedBlock {
  std::uint64_t codes = 0;
  std::uint8_t scale = 0;
};

/// A global scale in both conventions. Each rule computes one and takes the other as its reciprocal.
struct GlobalScale {
  float inverse;  ///< Multiplies the input.
  float stored;   ///< Multiplies decoded values.

  BLOCKSCALE_INLINE static GlobalScale from_stored(float stored) { return {1.0F / stored, stored}; }
  BLOCKSCALE_INLINE static GlobalScale from_inverse(float inverse) { return {inverse, 1.0F / inverse}; }

  BLOCKSCALE_INLINE static GlobalScale from_amax(float amax, Rule rule) {
    if (amax == 0) return {1.0F, 1.0F};
    amax = std::max(amax, 0x1p-107F);  // below this, the reciprocal of the least block's scale would overflow
    const float range = E4M3::largest() * E2M1::largest();
    return rule == Rule::b12x ? from_inverse(range / amax) : from_stored(amax / range);
  }
};

template <class Encode>
BLOCKSCALE_INLINE std::uint64_t encode_block(const BlockValues& x, Encode encode) {
  std::uint64_t codes = 0;
  for (int i = 0; i < Nvfp4::kBlock; ++i) codes |= std::uint64_t{encode(x[i])} << i * E2M1::kBits;
  return codes;
}

BLOCKSCALE_INLINE QuantizedBlock quantize_block(const BlockValues& x, const GlobalScale& global, Rule rule) {
  std::uint32_t largest = 0;
  for (const float value : x) largest = std::max(largest, magnitude_bits(value));
  if (largest > kFloatInfinity) return {0, E4M3::kSign - 1};
  const auto amax = bits_as<float>(largest);

  float ideal = 0;  // NaN, from a global scale that is not positive and finite, stays NaN through std::max
  if (rule == Rule::b12x) {
    ideal = global.inverse * (amax / E2M1::largest());
  } else if (rule == Rule::torchao) {
    ideal = std::max(amax / E2M1::largest() / global.stored, 0x1p-6F);
  } else {
    ideal = amax / (E2M1::largest() * global.stored);
    ideal = ideal == 0 ? 1.0F : std::max(ideal, 0x1p-9F);
  }
  const auto byte = static_cast<std::uint8_t>(E4M3::encode(ideal));
  const float scale = E4M3::decode(byte);

  if (rule == Rule::b12x) {
    if (scale == 0) return {0, byte};
    const float factor = 1.0F / (scale * (1.0F / global.inverse));
    return {encode_block(x,
                         [=](float value) {
                           const std::uint32_t code = E2M1::encode(value == 0 ? 0.0F : value * factor);
                           return code == E2M1::kSign ? 0 : code;
                         }),
            byte};
  }
  if (rule == Rule::torchao) {
    const float factor = 1.0F / global.stored / scale;
    return {encode_block(x, [=](float value) { return E2M1::encode(value == 0 ? value : value * factor); }), byte};
  }
  const float divisor = scale * global.stored;
  return {encode_block(x,
                       [=](float value) {
                         const float quotient = value / divisor;
                         return E2M1::encode(value == 0 || quotient == 0 ? 0.0F : quotient);
                       }),
          byte};
}

/// One call of `quantize`, as steps that may run in any order within each of two passes.
struct Quantizer {
  DenseView x;
  QuantizedOutput out;
  QuantizeOptions options;  ///< Its rule is never `automatic`.
  std::uint32_t* amax;      ///< The workspace: the bits of each batch's, or each row's, largest finite magnitude.

  [[nodiscard]] BLOCKSCALE_INLINE bool is_dynamic() const {
    return options.global_scale == GlobalScaleMode::tensor || options.global_scale == GlobalScaleMode::row;
  }

  [[nodiscard]] BLOCKSCALE_INLINE std::int64_t blocks() const { return x.shape.cols / Nvfp4::kBlock; }

  /// The rows and blocks of a batch that `write_block` must visit.
  [[nodiscard]] BLOCKSCALE_INLINE ScaleExtent extent() const {
    return scale_extent(out.scale_layout, x.shape.rows, blocks());
  }

  /// The rows and batches that `write_global_scale` must visit.
  [[nodiscard]] BLOCKSCALE_INLINE Shape global_scales() const {
    return {out.global_scale.row_stride != 0 ? x.shape.rows : 1, 1,
            out.global_scale.batch_stride != 0 ? x.shape.batches : 1};
  }

  [[nodiscard]] BLOCKSCALE_INLINE std::int64_t valid_rows(std::int64_t batch) const {
    return options.counts == nullptr ? x.shape.rows : std::min<std::int64_t>(options.counts[batch], x.shape.rows);
  }

  [[nodiscard]] BLOCKSCALE_INLINE std::uint32_t* amax_of(std::int64_t batch, std::int64_t row) const {
    return amax + (options.global_scale == GlobalScaleMode::row ? batch * x.shape.rows + row : batch);
  }

  /// First pass, for a dynamic scale only. Leaving out NaN and infinity keeps their harm within their own blocks.
  template <class In>
  [[nodiscard]] BLOCKSCALE_INLINE std::uint32_t finite_amax(std::int64_t batch, std::int64_t row,
                                                            std::int64_t block) const {
    std::uint32_t largest = 0;
    for (const float value : read<In>(batch, row, block)) {
      const std::uint32_t magnitude = magnitude_bits(value);
      largest = std::max(largest, magnitude < kFloatInfinity ? magnitude : 0);
    }
    return largest;
  }

  [[nodiscard]] BLOCKSCALE_INLINE GlobalScale global_scale(std::int64_t batch, std::int64_t row) const {
    if (batch >= x.shape.batches && is_dynamic()) return {1.0F, 1.0F};
    if (is_dynamic()) return GlobalScale::from_amax(bits_as<float>(*amax_of(batch, row)), options.rule);
    const float given = value_of(options.given, row, batch);
    return options.global_scale == GlobalScaleMode::given ? GlobalScale::from_stored(given)
                                                          : GlobalScale::from_inverse(given);
  }

  BLOCKSCALE_INLINE void write_global_scale(std::int64_t batch, std::int64_t row) const {
    *row_of(out.global_scale, row, batch) = global_scale(batch, row).stored;
  }

  template <class In>
  BLOCKSCALE_INLINE void write_block(std::int64_t batch, std::int64_t row, std::int64_t block) const {
    QuantizedBlock result;
    if (row < x.shape.rows && block < blocks()) {
      if (row < valid_rows(batch)) {
        result = quantize_block(read<In>(batch, row, block), global_scale(batch, row), options.rule);
      }
      store_item(row_of(out.codes, row, batch) + block * Nvfp4::kBlockBytes, result.codes);
    }
    *scale_of<Nvfp4>(out, row, block, batch) = result.scale;
  }

  template <class In>
  [[nodiscard]] BLOCKSCALE_INLINE BlockValues read(std::int64_t batch, std::int64_t row, std::int64_t block) const {
    using Bits = In::Bits;
    const auto bits =
        load_item<std::array<Bits, Nvfp4::kBlock>>(row_of<const Bits>(x, row, batch) + block * Nvfp4::kBlock);
    BlockValues values;
    for (int i = 0; i < Nvfp4::kBlock; ++i) values[i] = In::widen(bits[i]);
    return values;
  }
};

/// Code times block scale, which is exact.
BLOCKSCALE_INLINE BlockValues decode_block(const QuantizedView& q, std::int64_t batch, std::int64_t row,
                                           std::int64_t block) {
  const auto codes = load_item<std::uint64_t>(row_of(q.codes, row, batch) + block * Nvfp4::kBlockBytes);
  const float scale = E4M3::decode(*scale_of<Nvfp4>(q, row, block, batch));
  BlockValues values;
  for (int i = 0; i < Nvfp4::kBlock; ++i) values[i] = E2M1::decode(codes >> i * E2M1::kBits & 0xF) * scale;
  return values;
}

template <class Out>
BLOCKSCALE_INLINE void dequantize_block(const QuantizedView& q, const DenseOutput& out, std::int64_t batch,
                                        std::int64_t row, std::int64_t block) {
  using Bits = Out::Bits;
  const BlockValues values = decode_block(q, batch, row, block);
  const float global = value_of(q.global_scale, row, batch);
  std::array<Bits, Nvfp4::kBlock> bits;
  for (int i = 0; i < Nvfp4::kBlock; ++i) bits[i] = Out::narrow(values[i] * global);
  store_item(row_of<Bits>(out, row, batch) + block * Nvfp4::kBlock, bits);
}

}  // namespace blockscale
