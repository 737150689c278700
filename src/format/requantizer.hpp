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

  /// Calls `visit` with a std::type_identity of the class of rules.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
  template <class Visit>
  BLOCKSCALE_INLINE void with_rules(Visit visit) const {
    if (format == Format::mxfp8) return visit(std::type_identity<Mxfp8Rules>{});
    if (format == Format::mxfp4) return visit(std::type_identity<Mxfp4Rules>{});
    if (rule == Rule::b12x) return visit(std::type_identity<Nvfp4Rules<Rule::b12x>>{});
    if (rule == Rule::torchao) return visit(std::type_identity<Nvfp4Rules<Rule::torchao>>{});
    visit(std::type_identity<Nvfp4Rules<Rule::modelopt>>{});
  }

  [[nodiscard]] BLOCKSCALE_INLINE GlobalScale global_scale(std::int64_t m) const {
    return inverse ? GlobalScale::from_inverse(given.factor(m)) : GlobalScale::from_stored(given.factor(m));
  }

  /// Writes the run from column n of row m, whose codes start at `codes`.
  template <Format Known>
  BLOCKSCALE_INLINE void store(std::uint8_t* codes, std::uint32_t m, std::uint32_t n, const QuantizedRun& run) const {
    constexpr FormatSizes kSizes = sizes_of(Known);
    const std::uint32_t col = first_col + n;
    store_codes(codes + col / (8 / kSizes.bits), run.codes, kSizes.bits);
    if (kSizes.block == kRunLength || col % kSizes.block == 0)
      *scale_at(m, col / kSizes.block) = static_cast<std::uint8_t>(run.scale);
  }

  void skip_rows(std::int64_t rows) {
    scales = scale_at(static_cast<std::uint32_t>(rows), 0);
    given.skip(rows);
    if (stored != nullptr) stored += rows * stored_stride;
  }

 private:
  [[nodiscard]] BLOCKSCALE_INLINE std::uint8_t* scale_at(std::uint32_t row, std::uint32_t block) const {
    if (!interleaved) return scales + row * scale_stride + block;
    return scales + Interleaved::offset<std::uint64_t>(row, block, scale_stride);
  }
};

}  // namespace blockscale
