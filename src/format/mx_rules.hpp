// How MX blocks are quantized.
#pragma once

#include "format/rules.hpp"

namespace blockscale {

template <Format MxFormat, class Element>
class MxRules {
 public:
  static constexpr Format kFormat = MxFormat;
  static constexpr bool kFiniteAmax = false;

  BLOCKSCALE_INLINE static GlobalScale global_scale(float amax, Rule /*rule*/) {
    return GlobalScale::from_inverse(E4M3::largest() * Element::largest() / std::max(amax, 1e-6F));
  }

  /// Only Rule::global has a global scale other than 1.
  BLOCKSCALE_INLINE MxRules(Rule rule, const GlobalScale& global) : rule_(rule), global_(global.inverse) {}

  /// A run is RunValues, or with a global scale of 1 it may be BF16.
  template <class Run>
  [[nodiscard]] BLOCKSCALE_INLINE QuantizedRun quantize(const Run& x, float amax) const {
    const std::uint32_t byte = scale_byte(amax);
    // No finite block has the greatest scale, so the reciprocal is a normal number.
    const float reciprocal = byte == 0 && rule_ == Rule::moe ? 0.0F : bits_as<float>((2 * E8M0::kBias - byte) << 23);
    const RunCodes codes = encode_scaled_run<Element>(x, global_ * reciprocal);
    if (byte >= E8M0::kNan) return {{}, E8M0::kNan};  // tested last, so that a GPU needs no branch
    if (byte == 0 && rule_ == Rule::global) return {};
    return {rule_ == Rule::global ? without_negative_zeros<Element>(codes) : codes, byte};
  }

  /// E8M0::kNan or more if the block is not finite.
  [[nodiscard]] BLOCKSCALE_INLINE std::uint32_t scale_byte(float amax) const {
    constexpr std::uint32_t kTopExponent = (Element::kLargest >> 23) - E8M0::kBias;
    if (rule_ == Rule::global) return exponent_rounded_up(amax * global_ / Element::largest());
    const std::uint32_t floored = std::max(magnitude_bits(amax) >> 23, +kTopExponent) - kTopExponent;
    const float ratio = amax * (1.0F / Element::largest());
    std::uint32_t byte = exponent_rounded_up(ratio);
    if (rule_ != Rule::moe && ratio <= E8M0::decode(0)) byte = 0;
    if (rule_ == Rule::rows && amax == 0) byte = E8M0::kBias;
    if (rule_ == Rule::floor) byte = floored;
    return is_finite(amax) ? byte : E8M0::kNan;
  }

 private:
  Rule rule_;
  float global_;
};

using Mxfp4Rules = MxRules<Format::mxfp4, E2M1>;
using Mxfp6E2m3Rules = MxRules<Format::mxfp6_e2m3, E2M3>;
using Mxfp6E3m2Rules = MxRules<Format::mxfp6_e3m2, E3M2>;
using Mxfp8Rules = MxRules<Format::mxfp8, E4M3>;

}  // namespace blockscale
