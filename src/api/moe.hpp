// Calls for experts that have been checked and planned, for callers that size the workspace and run them in one go.
#pragma once

#include <vector>

#include "api/arena.hpp"
#include "api/staging.hpp"
#include "blockscale/moe.hpp"
#include "format/experts.hpp"

namespace blockscale {

class MoeGemm {
 public:
  MoeGemm(const Group& product, const Routing& routing, const Context& context, const GemmOptions& options);

  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes_; }

  /// The context's device is the constructor's.
  void run(const Context& context) const;

 private:
  Group product_;
  Routing routing_;
  GemmOptions options_;
  Backend backend_;
  bool is_empty_;
  std::optional<Staging> staging_;
  std::size_t workspace_bytes_ = 0;
};

class Moe {
 public:
  Moe(const MoeLayer& layer, int device, const GemmOptions& options);

  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes_; }

  /// The context's device is the constructor's.
  void run(const Context& context) const;

 private:
  /// The front of the workspace. The rest is the products' own.
  struct Buffers {
    std::int32_t* ends;
    std::int32_t* sources;
    std::int32_t* rows;
    std::byte* gated;    ///< [slots, I]
    std::byte* results;  ///< [slots, H]
  };

  Buffers buffers_from(Arena& arena) const;
  [[nodiscard]] std::vector<RoutedProduct> products(const Buffers& buffers) const;

  MoeLayer layer_;
  GemmOptions options_;
  Backend backend_;
  std::int32_t top_k_;  ///< 0 if there are no experts, so that no slot adds anything.
  std::int32_t slots_;
  std::size_t buffer_bytes_ = 0;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace blockscale
