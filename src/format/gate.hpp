// The activation between an expert's two products.
#pragma once

#include "format/run.hpp"

namespace blockscale {

/// Columns 2j and 2j + 1 of a gated product are the gate and the up value of column j of its output, which is
/// g * sigmoid(sharpness * g) * (u + shift), with g at most `limit` and u within ±limit.
struct Gate {
  /// If not 0, b has this many gate rows and then as many up rows. Otherwise column n is that of row n.
  std::int32_t half;
  float limit;
  float sharpness;
  float shift;

  template <class Index>
  [[nodiscard]] BLOCKSCALE_INLINE Index row_of_b(Index n) const {
    return half == 0 ? n : (n >> 1) + (n & 1) * half;
  }

  /// NaN stays NaN.
  [[nodiscard]] BLOCKSCALE_INLINE float operator()(float gate, float up) const {
    gate = gate > limit ? limit : gate;
    up = std::fabs(up) > limit ? std::copysign(limit, up) : up;
#ifdef __CUDA_ARCH__
    return __fdividef(gate, 1.0F + __expf(-sharpness * gate)) *
           (up + shift);  // far within a 16-bit result's last place
#else
    return gate / (1.0F + std::exp(-sharpness * gate)) * (up + shift);
#endif
  }

  template <class Out>
  [[nodiscard]] BLOCKSCALE_INLINE std::array<typename Out::Bits, kRunLength / 2> apply(const RunBits<Out>& run) const {
    const RunValues values = widen_run<Out>(run);
    std::array<typename Out::Bits, kRunLength / 2> results;
    for (int i = 0; i < kRunLength / 2; ++i) results[i] = Out::narrow((*this)(values[2 * i], values[2 * i + 1]));
    return results;
  }
};

}  // namespace blockscale
