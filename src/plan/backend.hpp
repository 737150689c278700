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
  bool has_code = true;      ///< Whether this build has any for it.
  bool has_own_code = true;  ///< Whether it has its own_backend too.

  bool operator==(const Hardware&) const = default;
};

constexpr bool is_blackwell(Backend backend) { return backend == Backend::sm100 || backend == Backend::sm120; }
constexpr bool runs_on_gpu(Backend backend) { return backend >= Backend::sm90; }

/// The one that was written for a GPU.
constexpr Backend own_backend(int compute_capability) {
  const int major = compute_capability / 10;
  return major == 9 ? Backend::sm90 : major == 10 ? Backend::sm100 : major == 12 ? Backend::sm120 : Backend::sm80;
}

/// The back ends that can run on the hardware, fastest first.
std::span<const Backend> backends_for(const Hardware& hardware);

/// Resolves `automatic`, and refuses a back end that cannot run.
Backend choose_backend(Backend requested, const Hardware& hardware);

}  // namespace blockscale::plan
