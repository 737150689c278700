// A product that has been checked and planned, for callers that size the workspace and run it in one go.
#pragma once

#include "api/staging.hpp"
#include "format/sweeps.hpp"
#include "plan/passes.hpp"

namespace blockscale {

class GroupedGemm {
 public:
  /// The context needs no workspace yet.
  GroupedGemm(std::span<const Group> groups, const Context& context, const GemmOptions& options);

  /// Its errors name `a`, not `a[0]`.
  GroupedGemm(const Group& product, const Context& context, const GemmOptions& options);

  [[nodiscard]] std::size_t workspace_bytes() const {
    return (staging_ ? staging_->workspace_bytes() : 0) + passes_.workspace_bytes;
  }

  /// What callers are told: with an expansion that these sizes are spared, since a smaller M could need it.
  [[nodiscard]] std::size_t ample_workspace_bytes() const {
    return workspace_bytes() + std::max(passes_.spared_bytes, passes_.workspace_bytes) - passes_.workspace_bytes;
  }

  [[nodiscard]] std::string explain() const;

  /// The context's device is the constructor's.
  void run(const Context& context) const;

 private:
  void choose_plan(std::span<const Group> groups, const Context& context);
  [[nodiscard]] std::optional<plan::Passes> quantizing_pass(std::span<const Group> groups) const;
  [[nodiscard]] plan::Passes passes_of(std::span<const Group> groups) const;
  void launch(const plan::Passes& passes, const Context& context) const;

  int device_;
  Backend backend_ = Backend::automatic;
  GemmOptions options_;
  plan::Passes passes_;             ///< On the CPU, only its products.
  std::optional<Staging> staging_;  ///< If there is one, the passes are planned again when its addresses are known.
  std::vector<CopyGlobalScale> empty_results_;
};

}  // namespace blockscale
