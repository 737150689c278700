// Where the runs of a quantized output go, its padding included.
#pragma once

#include "format/codes.hpp"
#include "format/matrix.hpp"

namespace blockscale {

/// The runs that a pass visits.
struct RunExtent {
  std::int64_t batches;
  int rows;
  int runs;
};

BLOCKSCALE_INLINE RunExtent runs_of(const Shape& shape) {
  return {shape.batches, static_cast<int>(shape.rows), static_cast<int>(shape.cols) / kRunLength};
}

/// With the runs for which only interleaved scales have a place.
BLOCKSCALE_INLINE RunExtent scaled_runs_of(const QuantizedOutput& out, const FormatSizes& sizes) {
  const RunExtent extent = runs_of(out.shape);
  if (out.scale_layout == ScaleLayout::plain) return extent;
  return {extent.batches, round_up(extent.rows, Interleaved::kRows),
          round_up(extent.runs, Interleaved::kBlocks * sizes.block / kRunLength)};
}

/// The rows and batches for which an output holds a global scale.
BLOCKSCALE_INLINE Shape global_scales_of(const QuantizedOutput& out) {
  return {out.global_scale.row_stride != 0 ? out.shape.rows : 1, 1,
          out.global_scale.batch_stride != 0 ? out.shape.batches : 1};
}

BLOCKSCALE_INLINE bool has_global_scale_at(const QuantizedOutput& out, std::int64_t batch, int row) {
  const Shape scales = global_scales_of(out);
  return out.global_scale.data != nullptr && row < scales.rows && batch < scales.batches;
}

/// Writes the runs of one row, which may be one of padding. What has no place in the output is left out.
class RowWriter {
 public:
  BLOCKSCALE_INLINE RowWriter(const QuantizedOutput& out, const FormatSizes& sizes, std::int64_t batch, int row)
      : sizes_(sizes) {
    const RunExtent filled = runs_of(out.shape);
    const RunExtent scaled = scaled_runs_of(out, sizes);
    if (row < filled.rows) {
      codes_ = row_of(out.codes, row, batch);
      coded_runs_ = filled.runs;
    }
    if (row < scaled.rows && sizes.scale_bytes != 0 && row % sizes.block_rows == 0) {
      const std::int64_t blocks = static_cast<int>(out.shape.cols) / sizes.block;
      scales_ = row_of(out.scales, 0, batch) +
                scale_offset(out.scale_layout, out.scales.row_stride, row / sizes.block_rows, 0, blocks);
      scaled_runs_ = scaled.runs;
      atom_gap_ = out.scale_layout == ScaleLayout::plain ? 0 : Interleaved::kAtomBytes - Interleaved::kBlocks;
    }
  }

  /// For row-major codes.
  BLOCKSCALE_INLINE void write_codes(int run, const RunCodes& codes) const {
    if (run < coded_runs_) store_codes(codes_ + run * (kRunLength * sizes_.bits / 8), codes, sizes_.bits);
  }

  /// A block's first run stores its scale.
  BLOCKSCALE_INLINE void write_scale(int run, std::uint32_t bits) const {
    const unsigned runs_in_block = sizes_.block / kRunLength;
    if (run >= scaled_runs_ || run % runs_in_block != 0) return;
    const unsigned block = run / runs_in_block;
    if (sizes_.scale_bytes == 1) {
      scales_[block + std::uint64_t{block / Interleaved::kBlocks} * atom_gap_] = static_cast<std::uint8_t>(bits);
    } else {
      reinterpret_cast<float*>(scales_)[block] = bits_as<float>(bits);
    }
  }

 private:
  FormatSizes sizes_;
  std::uint8_t* codes_ = nullptr;
  std::uint8_t* scales_ = nullptr;
  int coded_runs_ = 0;
  int scaled_runs_ = 0;
  unsigned atom_gap_ = 0;  ///< The bytes of other rows that follow each four scales.
};

}  // namespace blockscale
