// The warp's matrix instruction: d[16 x 8] += a[16 x 16] * transpose(b[8 x 16]), into FP32.
#pragma once

#include <array>
#include <cstdint>

namespace blockscale::cuda::mma {

/// Rows lane / 4 and eight further on, by columns 2 * (lane % 4) and the next.
using Sums = std::array<float, 4>;

#define BLOCKSCALE_MMA(name, types)                                                                      \
  __device__ __forceinline__ void name(Sums& d, uint4 a, uint2 b) {                                      \
    asm("mma.sync.aligned." types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                 \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));                                   \
  }

BLOCKSCALE_MMA(f16, "m16n8k16.row.col.f32.f16.f16")
BLOCKSCALE_MMA(bf16, "m16n8k16.row.col.f32.bf16.bf16")

#undef BLOCKSCALE_MMA

}  // namespace blockscale::cuda::mma
