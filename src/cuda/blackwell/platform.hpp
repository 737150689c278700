// What the host needs of a Blackwell GPU. A test build has a header of the same name from tests/model in its place.
#pragma once

#include "cuda/common/runtime.hpp"

namespace blockscale::cuda::blackwell {

/// The compute capability to plan for, given a device's own.
inline int planned_capability(int own) { return own; }

using TensorMap = CUtensorMap;

inline void encode(TensorMap& map, const plan::ByteMatrices& matrices, const Box& box) {
  encode_tensor_map(map, matrices, box);
  // Some drivers wrongly set bit 85 for a small tensor with gaps, and loads then fault at random. Clearing it is the
  // remedy in the release notes of driver 595.71.05.
  const auto& [base, size, row_stride, count, step] = matrices;
  const std::int64_t span = (count - 1) * step + (size.rows - 1) * row_stride + size.row_bytes;
  if (span < 128 * 1024) map.opaque[1] &= ~(1ULL << 21);
}

}  // namespace blockscale::cuda::blackwell
