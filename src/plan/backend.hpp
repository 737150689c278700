// Which back ends run on which device.
#pragma once

#include <array>

#include "blockscale/types.hpp"

namespace blockscale::plan {

inline constexpr int kMaxCluster = 8;

/// What planning needs to know of a device.
struct Hardware {
  int device = kCpu;
  int compute_capability = 0;
  int multiprocessors = 0;
  /// By the size of a cluster: how many run at once, when a block fills a multiprocessor.
  std::array<int, kMaxCluster + 1> clusters = {};
  bool has_code = true;  ///< Whether this build has any for it.
  bool has_sm90_code = true;

  bool operator==(const Hardware&) const = default;
};

constexpr bool runs_on_gpu(Backend backend) { return backend == Backend::sm80 || backend == Backend::sm90; }

/// The back ends that can run on the hardware, fastest first.
std::span<const Backend> backends_for(const Hardware& hardware);

/// Resolves `automatic`, and refuses a back end that cannot run.
Backend choose_backend(Backend requested, const Hardware& hardware);

}  // namespace blockscale::plan
