// How NVFP4 blocks are quantized.
#pragma once

#include "format/rules.hpp"

namespace blockscale {

/// The rule is fixed when compiling: with a scale for every 16 elements, choosing it each time would show.
template <Rule Fixed>
class Nvfp4Rules {
 public:
  static constexpr Format kFormat = Format::nvfp4;
  static constexpr bool kFiniteAmax = false;

  BLOCKSCALE_INLINE static GlobalScale global_scale(float amax, Rule /*rule*/) {
    if (amax == 0) return {};
    amax = std::max(amax, 0x1p-107F);  // below this, the reciprocal of the least block's scale would overflow
    const float range = E4M3::largest() * E2M1::largest();
    return Fixed == Rule::b12x ? GlobalScale::from_inverse(range / amax) : GlobalScale::from_stored(amax / range);
  }

  BLOCKSCALE_INLINE Nvfp4Rules(Rule /*rule*/, const GlobalScale& global)
      : global_(Fixed == Rule::b12x ? global.inverse : global.stored), reciprocal_(1.0F / global_) {}

  [[nodiscard]] BLOCKSCALE_INLINE QuantizedRun quantize(RunValues x, float amax) const {
    const auto [byte, scale] = round_to_e4m3(ideal_scale(amax));
    x = Fixed == Rule::modelopt
            ? divide_run(x, scale * global_, amax)
            : multiply_run(x, Fixed == Rule::b12x ? 1.0F / (scale * reciprocal_) : reciprocal_ / scale);
    const RunCodes codes = Fixed == Rule::b12x ? encode_e2m1_run_without_negative_zeros(x) : encode_run<E2M1>(x);
    if (std::isnan(amax)) return {{}, E4M3::kSign - 1};  // tested last, so that a GPU needs no branch
    return {Fixed == Rule::b12x && scale == 0 ? RunCodes{} : codes, byte};
  }

  [[nodiscard]] BLOCKSCALE_INLINE QuantizedRun quantize(const RunBits<BFloat16>& x, float amax) const {
    return quantize(widen_run<BFloat16>(x), amax);
  }

 private:
  /// NaN, from a global scale that is not positive and finite, stays NaN through std::max.
  [[nodiscard]] BLOCKSCALE_INLINE float ideal_scale(float amax) const {
    if (Fixed == Rule::b12x) return global_ * (amax / E2M1::largest());
    if (Fixed == Rule::torchao) return std::max(amax / E2M1::largest() / global_, 0x1p-6F);
    const float ideal = amax / (E2M1::largest() * global_);
    return ideal == 0 ? 1.0F : std::max(ideal, 0x1p-9F);
  }

  float global_;  ///< In the rule's own convention.
  float reciprocal_;
};

}  // namespace blockscale
