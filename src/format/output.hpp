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

inline RunExtent runs_of(const Shape& shape) {
  return {shape.batches, static_cast<int>(shape.rows), static_cast<int>(shape.cols) / kRunLength};
}

/// With the runs for which only interleaved scales have a place.
inline RunExtent scaled_runs_of(const QuantizedOutput& out) {
  const RunExtent extent = runs_of(out.shape);
  if (out.scale_layout == ScaleLayout::plain) return extent;
  return {extent.batches, round_up(extent.rows, Interleaved::kRows),
          round_up(extent.runs, Interleaved::kBlocks * sizes_of(out.format).block / kRunLength)};
}

/// The rows and batches for which an output holds a global scale.
inline Shape global_scales_of(const QuantizedOutput& out) {
  return {out.global_scale.row_stride != 0 ? out.shape.rows : 1, 1,
          out.global_scale.batch_stride != 0 ? out.shape.batches : 1};
}

/// An output, with what every thread would otherwise work out from it.
struct Destination : QuantizedOutput {
  RunExtent filled;
  RunExtent scaled;
  std::int64_t band_stride;  ///< Of interleaved scales: the bytes of 128 rows.
  unsigned atom_gap;         ///< The bytes of other rows that follow each four scales of one.

  explicit Destination(const QuantizedOutput& out)
      : QuantizedOutput(out),
        filled(runs_of(shape)),
        scaled(scaled_runs_of(out)),
        band_stride(Interleaved::offset<std::int64_t>(Interleaved::kRows, 0, shape.cols / sizes_of(format).block)),
        atom_gap(scale_layout == ScaleLayout::plain ? 0 : Interleaved::kAtomBytes - Interleaved::kBlocks) {}

  /// Of the first in a row of scales.
  [[nodiscard]] BLOCKSCALE_INLINE std::int64_t scale_offset(unsigned row) const {
    if (scale_layout == ScaleLayout::plain) return row * scales.row_stride;
    return row / Interleaved::kRows * band_stride + Interleaved::offset(row % Interleaved::kRows, 0U, 0U);
  }

  /// Every row may ask, but only one of those that share a global scale stores it.
  BLOCKSCALE_INLINE void write_global_scale(std::int64_t batch, int row, float value) const {
    const bool is_first = (row == 0 || global_scale.row_stride != 0) && (batch == 0 || global_scale.batch_stride != 0);
    if (is_first && global_scale.data != nullptr) *row_of(global_scale, row, batch) = value;
  }
};

/// Writes the runs of one row, which may be one of padding. What has no place in the output is left out.
class RowWriter {
 public:
  /// `sizes` are the output's. A kernel passes constants.
  BLOCKSCALE_INLINE RowWriter(const Destination& out, const FormatSizes& sizes, std::int64_t batch, int row)
      : sizes_(sizes),
        codes_(row_of(out.codes, row, batch)),
        scales_(sizes.scale_bytes == 0 ? nullptr
                                       : row_of(out.scales, 0, batch) + out.scale_offset(row / sizes.block_rows)),
        coded_runs_(row < out.filled.rows ? out.filled.runs : 0),
        scaled_runs_(row < out.scaled.rows && sizes.scale_bytes != 0 && row % sizes.block_rows == 0 ? out.scaled.runs
                                                                                                    : 0),
        atom_gap_(out.atom_gap) {}

  /// For row-major codes.
  BLOCKSCALE_INLINE void write_codes(unsigned run, const RunCodes& codes) const {
    if (run < coded_runs_)
      store_codes(codes_ + std::uint64_t{run} * (kRunLength * sizes_.bits / 8), codes, sizes_.bits);
  }

  /// A block's first run stores its scale.
  BLOCKSCALE_INLINE void write_scale(unsigned run, std::uint32_t bits) const {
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
  std::uint8_t* codes_;
  std::uint8_t* scales_;
  unsigned coded_runs_;
  unsigned scaled_runs_;
  unsigned atom_gap_;
};

}  // namespace blockscale
