// Activations that are quantized, or joined and rotated, into the front of a workspace before their product runs.
#pragma once

#include <string>
#include <vector>

#include "blockscale/gemm.hpp"

namespace blockscale {

/// Whether a product's `dense_a` must first be quantized, joined or rotated, here or by its kernel.
bool needs_staging(const Group& group);

class Staging {
 public:
  /// The groups have been checked. `counts` is as in QuantizeOptions.
  explicit Staging(std::span<const Group> groups, const std::int32_t* counts = nullptr);

  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes_; }

  /// What `run` would return, but at addresses that are good only for planning.
  [[nodiscard]] std::span<const Group> planned() const { return planned_; }

  /// Takes workspace_bytes() off the front of the context's workspace, which has that many, and fills them.
  /// Returns the groups with what was staged as their a.
  [[nodiscard]] std::vector<Group> run(Context& context) const;

  [[nodiscard]] std::string explain() const;

 private:
  std::vector<Group> groups_;
  std::vector<Group> planned_;
  const std::int32_t* counts_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace blockscale
