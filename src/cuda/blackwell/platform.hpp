// What the host needs of a Blackwell GPU. A test build has a header of the same name from tests/model in its place.
#pragma once

#include "cuda/common/runtime.hpp"

namespace blockscale::cuda::blackwell {

/// The compute capability to plan for, given a device's own.
inline int planned_capability(int own) { return own; }

using TensorMap = CUtensorMap;

inline void encode(TensorMap& map, const plan::ByteMatrices& matrices, const Box& box) {
  encode_tensor_map(map, matrices, box);
}

}  // namespace blockscale::cuda::blackwell
