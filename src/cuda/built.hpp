// What this build holds.
#pragma once

#include "blockscale/types.hpp"

namespace blockscale::cuda {

/// Whether it has the portable kernels for a major compute capability.
constexpr bool has_code_for(int major) { return major < 31 && (BLOCKSCALE_BUILT_MAJORS >> major & 1) != 0; }

/// For the back ends of a GPU.
constexpr bool is_built(Backend backend) {
  if (backend == Backend::sm80) return true;
  const int major = backend == Backend::sm90 ? 9 : backend == Backend::sm100 ? 10 : 12;
  return (BLOCKSCALE_NATIVE_MAJORS >> major & 1) != 0;
}

}  // namespace blockscale::cuda
