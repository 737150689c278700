// What the quantizers of all formats have in common. Each family of formats has a class of rules, with:
//
//     kFormat
//     kFiniteAmax                     whether a block's amax leaves out infinity and NaN
//     global_scale(amax, rule)        the scale of a tensor, or a row, with that largest finite magnitude
//     Rules(rule, global)             what a row's blocks share
//     quantize(run, block's amax)     so a block may be spread over the registers of several threads
//
// Every operation is a true IEEE one, in the order that the rule's own code has it.
#pragma once

#include "blockscale/quantize.hpp"
#include "format/codes.hpp"
#include "format/formats.hpp"

namespace blockscale {

/// A global scale in both conventions. Each rule computes one and takes the other as its reciprocal.
struct GlobalScale {
  float inverse = 1.0F;  ///< Multiplies the input.
  float stored = 1.0F;   ///< Multiplies decoded values.

  BLOCKSCALE_INLINE static GlobalScale from_stored(float stored) { return {1.0F / stored, stored}; }
  BLOCKSCALE_INLINE static GlobalScale from_inverse(float inverse) { return {inverse, 1.0F / inverse}; }
};

/// Replaces `automatic` by the format's default. That of MX with a global scale is Rule::global instead.
constexpr Rule resolved(Rule rule, Format format) {
  if (rule != Rule::automatic || format == Format::fp8 || format == Format::fp8_block) return rule;
  return format == Format::nvfp4 ? Rule::b12x : Rule::ceil;
}

struct QuantizedRun {
  RunCodes codes = {};
  std::uint32_t scale = 0;  ///< The bits of its block's.
};

/// The exponent field of the least power of two that is not below a normal magnitude.
BLOCKSCALE_INLINE std::uint32_t exponent_rounded_up(float x) { return (magnitude_bits(x) + 0x7FFFFF) >> 23; }

}  // namespace blockscale
