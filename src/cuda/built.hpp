// What this build holds.
#pragma once

namespace blockscale::cuda {

/// Whether it has the portable kernels for a major compute capability.
constexpr bool has_code_for(int major) { return major < 31 && (BLOCKSCALE_BUILT_MAJORS >> major & 1) != 0; }

inline constexpr bool kHasSm90 = BLOCKSCALE_HAS_SM90 != 0;

}  // namespace blockscale::cuda
