// How the FP8 formats are quantized. Their codes can hold NaN, so a scale never needs to.
#pragma once

#include "format/rules.hpp"

namespace blockscale {

/// fp8: the global scale is the only one.
class Fp8Rules {
 public:
  static constexpr Format kFormat = Format::fp8;
  static constexpr bool kFiniteAmax = true;

  BLOCKSCALE_INLINE static GlobalScale global_scale(float amax, Rule rule) {
    const float scale = std::max(amax, 1e-4F) / E4M3::largest();
    return GlobalScale::from_stored(rule == Rule::pow2 ? bits_as<float>(exponent_rounded_up(scale) << 23) : scale);
  }

  BLOCKSCALE_INLINE Fp8Rules(Rule /*rule*/, const GlobalScale& global) : factor_(global.inverse) {}

  [[nodiscard]] BLOCKSCALE_INLINE QuantizedRun quantize(const RunValues& x, float /*amax*/) const {
    return {encode_run<E4M3>(multiply_run(x, factor_))};
  }

 private:
  float factor_;
};

/// fp8_block: each block is an fp8 tensor.
class Fp8BlockRules {
 public:
  static constexpr Format kFormat = Format::fp8_block;
  static constexpr bool kFiniteAmax = true;

  BLOCKSCALE_INLINE static GlobalScale global_scale(float /*amax*/, Rule /*rule*/) { return {}; }

  BLOCKSCALE_INLINE Fp8BlockRules(Rule rule, const GlobalScale& /*global*/) : rule_(rule) {}

  [[nodiscard]] BLOCKSCALE_INLINE QuantizedRun quantize(const RunValues& x, float amax) const {
    const GlobalScale scale = Fp8Rules::global_scale(amax, rule_);
    return {Fp8Rules(rule_, scale).quantize(x, amax).codes, bits_as<std::uint32_t>(scale.stored)};
  }

 private:
  Rule rule_;
};

}  // namespace blockscale
