// Products of block-scaled matrices.
#pragma once

#include <string>

#include "blockscale/types.hpp"

namespace blockscale {

/// One product, out = alpha * a * transpose(b), with a [M, K], b [N, K] and out [M, N], for each batch.
/// The sum is held in FP32, multiplied by (alpha * b's global scale) * a's global scale, and rounded to out's type.
struct Group {
  QuantizedView a;
  QuantizedView b;
  DenseOutput out;
  Factor alpha = {};  ///< One value a batch at most.
};

/// A GPU tile: rows of b by rows of a. Zero leaves a size to the planner.
struct TileHint {
  int weight_rows = 0;  ///< 128 or 256.
  int tokens = 0;       ///< An upper bound.

  bool operator==(const TileHint&) const = default;
};

struct GemmOptions {
  Backend backend = Backend::automatic;
  TileHint tile = {};  ///< For tuning: a back end may ignore it.
};

/// Computes every group. No output may overlap an operand or another output.
/// On a GPU it queues the work on the context's stream and returns without waiting.
BLOCKSCALE_EXPORT void grouped_gemm(std::span<const Group> groups, const Context& context = {},
                                    const GemmOptions& options = {});

/// The bytes of `Context::workspace` that the same call needs.
BLOCKSCALE_EXPORT std::size_t grouped_gemm_workspace(std::span<const Group> groups, const Context& context = {},
                                                     const GemmOptions& options = {});

/// The back end, tiles and schedule that the same call would use, as text for a person.
BLOCKSCALE_EXPORT std::string explain_grouped_gemm(std::span<const Group> groups, const Context& context = {},
                                                   const GemmOptions& options = {});

}  // namespace blockscale
