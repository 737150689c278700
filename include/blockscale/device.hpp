// What this build and this machine can run.
#pragma once

#include <string>
#include <vector>

#include "blockscale/types.hpp"

namespace blockscale {

struct DeviceInfo {
  int device = kCpu;
  std::string name;
  int compute_capability = 0;     ///< 90 for Hopper; 0 for the CPU.
  int processors = 0;             ///< A GPU's multiprocessors, or the CPU's threads.
  std::vector<Backend> backends;  ///< Those of this build that run here, fastest first.
  /// Empty, unless its Blackwell back end has failed the check that `init` makes. sm80 then runs in its place.
  std::string doubt = {};
};

/// The CPU, then each GPU that this build can see.
BLOCKSCALE_EXPORT std::vector<DeviceInfo> devices();

/// The back ends compiled into this build.
BLOCKSCALE_EXPORT std::vector<Backend> built_backends();

/// Does the one-time set-up that a device's first call otherwise does. Unlike the other calls, it may synchronize.
/// On a Blackwell GPU it also checks the native back end against sm80, which a call in a graph capture cannot.
BLOCKSCALE_EXPORT void init(int device);

BLOCKSCALE_EXPORT std::string_view version();

}  // namespace blockscale
