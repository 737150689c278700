// The ending of a product whose result is quantized.
#pragma once

#include "format/mx_rules.hpp"
#include "format/nvfp4_rules.hpp"
#include "format/scale_layout.hpp"
#include "format/values.hpp"

namespace blockscale {

struct Requantizer {
  std::uint8_t* scales;
  std::int64_t scale_stride;  ///< Of plain scales. For interleaved ones, the blocks in a row.
  Values given;               ///< NVFP4's global scale, for each row.
  float* stored;              ///< Where it goes.
  std::int32_t stored_stride;
  std::int32_t first_col;  ///< Of the output, in which batches may lie side by side.
  Format format;           ///< MXFP8, MXFP4 or NVFP4.
  Rule rule;               ///< Not `automatic`.
  bool inverse;            ///< `given` multiplies the input.
  bool interleaved;

  /// Writes the run from column n of row m, whose codes start at `codes`.
  BLOCKSCALE_INLINE void store(std::uint8_t* codes, std::int64_t m, std::int64_t n, const RunValues& values,
                               float block_amax) const {
    const auto col = static_cast<std::uint32_t>(first_col + n);
    QuantizedRun run;
    if (format == Format::nvfp4) {
      const GlobalScale global = inverse ? GlobalScale::from_inverse(given[m]) : GlobalScale::from_stored(given[m]);
      if (n == 0) stored[m * stored_stride] = global.stored;  // rows that share it write the same
      run = rule == Rule::b12x      ? Nvfp4Rules<Rule::b12x>(rule, global).quantize(values, block_amax)
            : rule == Rule::torchao ? Nvfp4Rules<Rule::torchao>(rule, global).quantize(values, block_amax)
                                    : Nvfp4Rules<Rule::modelopt>(rule, global).quantize(values, block_amax);
    } else {
      run = format == Format::mxfp8 ? Mxfp8Rules(rule, {}).quantize(values, block_amax)
                                    : Mxfp4Rules(rule, {}).quantize(values, block_amax);
    }
    format == Format::mxfp8 ? store_codes(codes + col, run.codes, 8) : store_codes(codes + col / 2, run.codes, 4);
    if (format == Format::nvfp4 || col % Mx<E4M3>::kBlock == 0) {
      *scale_at(m, format == Format::nvfp4 ? col / Nvfp4::kBlock : col / Mx<E4M3>::kBlock) =
          static_cast<std::uint8_t>(run.scale);
    }
  }

  void skip_rows(std::int64_t rows) {
    scales = scale_at(rows, 0);
    given.skip(rows);
    if (stored != nullptr) stored += rows * stored_stride;
  }

 private:
  [[nodiscard]] BLOCKSCALE_INLINE std::uint8_t* scale_at(std::int64_t row, std::uint32_t block) const {
    if (!interleaved) return scales + row * scale_stride + block;
    return scales + Interleaved::offset<std::uint64_t>(row, block, scale_stride);
  }
};

}  // namespace blockscale
