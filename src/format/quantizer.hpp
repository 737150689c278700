// One call of `quantize`: what the CPU's loops and the GPU's kernels share.
#pragma once

#include "format/fp8_rules.hpp"
#include "format/input.hpp"
#include "format/mx_rules.hpp"
#include "format/nvfp4_rules.hpp"
#include "format/output.hpp"

namespace blockscale {

/// Calls `visit` with a std::type_identity of the format's class of rules.
template <class Visit>
void with_rules(Format format, Rule rule, Visit visit) {
  switch (format) {
    case Format::nvfp4:
      if (rule == Rule::torchao) return visit(std::type_identity<Nvfp4Rules<Rule::torchao>>{});
      if (rule == Rule::modelopt) return visit(std::type_identity<Nvfp4Rules<Rule::modelopt>>{});
      return visit(std::type_identity<Nvfp4Rules<Rule::b12x>>{});
    case Format::mxfp4:
      return visit(std::type_identity<Mxfp4Rules>{});
    case Format::mxfp6_e2m3:
      return visit(std::type_identity<Mxfp6E2m3Rules>{});
    case Format::mxfp6_e3m2:
      return visit(std::type_identity<Mxfp6E3m2Rules>{});
    case Format::mxfp8:
      return visit(std::type_identity<Mxfp8Rules>{});
    case Format::fp8:
      return visit(std::type_identity<Fp8Rules>{});
    case Format::fp8_block:
      return visit(std::type_identity<Fp8BlockRules>{});
  }
}

struct Quantizer {
  DenseView x;
  Destination out;
  QuantizeOptions options;  ///< With the format's defaults filled in. Having no global scale is being given 1.
  std::uint32_t* amax;      ///< The workspace: the bits of each batch's largest finite magnitude.
  Input input = Input::of(options.input);

  [[nodiscard]] BLOCKSCALE_INLINE bool by_tensor() const { return options.global_scale == GlobalScaleMode::tensor; }
  [[nodiscard]] BLOCKSCALE_INLINE bool by_row() const { return options.global_scale == GlobalScaleMode::row; }

  [[nodiscard]] BLOCKSCALE_INLINE int runs() const { return out.filled.runs; }

  [[nodiscard]] BLOCKSCALE_INLINE int valid_rows(std::int64_t batch) const {
    return options.counts == nullptr ? out.filled.rows : std::min(options.counts[batch], out.filled.rows);
  }

  /// If the input is plain.
  template <class In>
  [[nodiscard]] BLOCKSCALE_INLINE const In::Bits* source(std::int64_t batch, int row, int run) const {
    return row_of<const typename In::Bits>(x, row, batch) + run * kRunLength;
  }

  /// For any input.
  [[nodiscard]] BLOCKSCALE_INLINE RunValues read(std::int64_t batch, int row, int run) const {
    return input.read(matrix_of(x, batch), row, run * kRunLength);
  }

  /// Of a row that exists. `found` is the amax of its tensor, or its own, if the scale is derived from one.
  template <class Rules>
  [[nodiscard]] BLOCKSCALE_INLINE GlobalScale global_scale(std::int64_t batch, int row, float found) const {
    if (by_tensor() || by_row()) return Rules::global_scale(found, options.rule);
    const float given = value_of(options.given, row, batch);
    return options.global_scale == GlobalScaleMode::given ? GlobalScale::from_stored(given)
                                                          : GlobalScale::from_inverse(given);
  }

  /// The rules of a row, which may be one of padding. One caller for each row `stores` its global scale.
  template <class Rules>
  [[nodiscard]] BLOCKSCALE_INLINE Rules start_row(std::int64_t batch, int row, float row_amax, bool stores) const {
    if (row >= out.filled.rows) return {options.rule, {}};
    const std::uint32_t found = by_tensor() ? amax[batch] : bits_as<std::uint32_t>(row_amax);
    const GlobalScale global = global_scale<Rules>(batch, row, bits_as<float>(found));
    if (stores) out.write_global_scale(batch, row, global.stored);
    return {options.rule, global};
  }
};

}  // namespace blockscale
