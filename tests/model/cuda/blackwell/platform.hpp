// Stands in for src/cuda/blackwell/platform.hpp, so that a Hopper GPU passes for a Blackwell one.
#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string_view>

#include "cuda/common/runtime.hpp"

namespace blockscale::cuda::blackwell {

inline int planned_capability(int /*own*/) {
  const char* const given = std::getenv("BLOCKSCALE_MODEL");  // NOLINT(concurrency-mt-unsafe): nothing sets it
  const std::string_view name = given == nullptr ? "" : given;
  if (name != "sm100" && name != "sm120") throw std::runtime_error("this build needs BLOCKSCALE_MODEL=sm100 or sm120");
  return name == "sm100" ? 100 : 120;
}

/// Hopper's TMA reads plain bytes. It cannot pad codes, so the model copies those boxes itself.
struct TensorMap {
  CUtensorMap of_bytes;
  plan::ByteMatrices matrices;
  Box box;
};

inline void encode(TensorMap& map, const plan::ByteMatrices& matrices, const Box& box) {
  map.matrices = matrices;
  map.box = box;
  if (box.padded_bits == 0) return encode_tensor_map(map.of_bytes, matrices, box);
  const auto& [base, size, row_stride, count, step] = matrices;
  const bool aligned = reinterpret_cast<std::uintptr_t>(base) % 32 == 0 && (size.rows == 1 || row_stride % 32 == 0) &&
                       (count == 1 || step % 32 == 0);
  if (!aligned || size.row_bytes * 8 % (128 * box.padded_bits) != 0 || box.row_bytes != 128 || box.rows > 256 ||
      !box.swizzled) {
    throw std::runtime_error("the model refused a tensor map of padded codes");
  }
}

}  // namespace blockscale::cuda::blackwell
