// Quantizes tokens to MXFP8 inside a product's kernel. No codes are made: a value is rounded, in BF16, to what its code
// and scale would stand for.
#pragma once

#include "cuda/common/decoders.cuh"
#include "format/input.hpp"
#include "format/mx_rules.hpp"

namespace blockscale::cuda {

/// Rounds to BF16 towards zero, and sets the last bit if that loses any. The largest magnitude then gives the same
/// scale as before, and a second rounding, to E4M3's four bits, the same result as one.
__device__ __forceinline__ RunPairs round_to_odd(const RunValues& values) {
  RunPairs pairs;
#pragma unroll
  for (int i = 0; i < kRunLength / 2; ++i) {
    const auto [even, odd] = bits_as<uint2>(float2{values[2 * i], values[2 * i + 1]});
    pairs[i] = top_halves(values[2 * i], values[2 * i + 1]) | __vminu2(ptx::permute(even, odd, 0x5410), 0x00010001);
  }
  return pairs;
}

__device__ __forceinline__ float amax_of(const RunPairs& pairs) {
  return run_amax<BFloat16>(bits_as<RunBits<BFloat16>>(pairs));
}

/// Rounds a block. Returns false if it is too near the ends of BF16's range.
__device__ __forceinline__ bool round_to_mxfp8(Codes<16>& pairs, Rule rule) {
  const auto [front, back] = bits_as<std::array<RunPairs, 2>>(pairs);
  const float amax = larger_magnitude(amax_of(front), amax_of(back));
  __builtin_assume(rule != Rule::global);
  const std::uint32_t byte = max(Mxfp8Rules(rule, {}).scale_byte(amax), 7U);
  const auto twice = [](std::uint32_t exponent, std::uint32_t mantissa) {
    return exponent * 0x00800080U + mantissa * 0x00010001U;
  };
  if (rule == Rule::floor) {  // the one under which values pass 448
#pragma unroll
    for (std::uint32_t& pair : pairs)
      asm("min.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(twice(byte + 8, 0x60)));
  }
  // The last place of 24 times a value's power of two is E4M3's step there, so a sum with that rounds the value.
  // Below E4M3's least normal number the step stays the same.
  const auto least = bits_as<__nv_bfloat162>(byte >= E8M0::kNan ? ~0U : twice(byte - 6, 0x40));
#pragma unroll
  for (std::uint32_t& pair : pairs) {
    std::uint32_t power;  // (pair & exponents) | half, which the compiler would make two instructions
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(power) : "r"(pair), "r"(twice(0xFF, 0)), "r"(twice(0, 0x40)));
    const auto anchor = __hmax2_nan(bits_as<__nv_bfloat162>(power), least);
    const auto sum = __hfma2(anchor, bf16_power(4), bits_as<__nv_bfloat162>(pair));
    pair = bits_as<std::uint32_t>(__hfma2(anchor, __hneg2(bf16_power(4)), sum));
  }
  return amax == 0 || (amax >= 0x1p-100F && amax < 0x1p120F) || !is_finite(amax);
}

/// The same for a block as it is stored, which may be FP16 or have to be rotated.
__device__ __forceinline__ bool quantize_run(Codes<16>& values, const QuantizingInput& how, const Matrix& a, int row,
                                             int col) {
  if (col < a.cols && (a.kind == Kind::float16 || how.input.rotated_index(col + kRunLength) >= 0 ||
                       how.input.rotated_index(col) >= 0)) {
    auto halves = bits_as<std::array<RunPairs, 2>>(values);
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const auto bits = bits_as<RunBits<Float16>>(halves[0]);
      const RunValues wide = a.kind == Kind::float16 ? widen_run<Float16>(bits) : widen_run<BFloat16>(bits);
      halves = {halves[1], round_to_odd(how.input.rotate(wide, row, col + half * kRunLength))};
    }
    values = bits_as<Codes<16>>(halves);
  }
  return round_to_mxfp8(values, how.rule);
}

/// Four lanes fetch a token's angles, or each rotation would wait for the position and then for those.
__device__ __forceinline__ void prefetch_angles(const Input& input, int row, unsigned quarter) {
  if (input.cache.shape.cols == 0) return;
  const std::byte* const angles = input.angles_at(index_at(input.positions, row));
  const int bytes = angles == nullptr ? 0 : element_bytes(input.cache.dtype);
#pragma unroll 1
  for (unsigned at = quarter * 32; at < input.cache.shape.cols * bytes; at += 128) ptx::prefetch_near(angles + at);
}

/// The same value for any input, slowly. A warp has the 32 columns of a block.
__device__ __forceinline__ double quantized_value(const QuantizingInput& how, const Matrix& a, int row, int col) {
  const RunValues run = how.input.read(a, row, col / kRunLength * kRunLength);
  float amax = run_amax<Float32>(bits_as<RunBits<Float32>>(run));
  amax = larger_magnitude(amax, __shfl_xor_sync(~0U, amax, kRunLength));
  const RunValues own{run[col % kRunLength]};
  const QuantizedRun quantized = Mxfp8Rules(how.rule, {}).quantize(own, amax);
  return static_cast<double>(E4M3::decode(quantized.codes[0])) * E8M0::decode(quantized.scale);
}

}  // namespace blockscale::cuda
