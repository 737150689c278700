// Which back ends run on which device.
#pragma once

#include "blockscale/types.hpp"

namespace blockscale::plan {

/// What planning needs to know of a device.
struct Hardware {
  int device = kCpu;
  int compute_capability = 0;
  int multiprocessors = 0;
};

/// The back ends that can run on the hardware, fastest first.
std::span<const Backend> backends_for(const Hardware& hardware);

/// Resolves `automatic`, and refuses a back end that cannot run.
Backend choose_backend(Backend requested, const Hardware& hardware);

}  // namespace blockscale::plan
