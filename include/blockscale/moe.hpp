// Products for mixtures of experts. Which rows each expert has is known only to the device.
#pragma once

#include "blockscale/gemm.hpp"

namespace blockscale {

/// Exactly one is set: an int32 on the device for each expert, read when the product runs.
/// Whatever they hold, nothing outside the given buffers is touched: each is clamped to the rows that exist.
struct Routing {
  /// `a` is [T, K], and expert e has the rows from offsets[e - 1], or 0, up to offsets[e]. They should not decrease.
  const std::int32_t* offsets = nullptr;
  /// `a` is [experts, most rows, K], and expert e has the first counts[e] rows of batch e.
  const std::int32_t* counts = nullptr;
};

/// Multiplies each expert's rows by its batch of `b`, as `gemm` does. Batches of `alpha` and `bias` go with the
/// experts. Rows of the output that no expert has are left as they are.
BLOCKSCALE_EXPORT void moe_gemm(const Group& product, const Routing& routing, const Context& context = {},
                                const GemmOptions& options = {});

/// The bytes of `Context::workspace` that the same call needs.
BLOCKSCALE_EXPORT std::size_t moe_gemm_workspace(const Group& product, const Routing& routing,
                                                 const Context& context = {}, const GemmOptions& options = {});

}  // namespace blockscale
