// The planner's view of a call's device.
#pragma once

#include "cuda/cuda.hpp"

namespace blockscale {

inline plan::Hardware hardware_of(int device) { return device == kCpu ? plan::Hardware{} : cuda::hardware(device); }

/// Refuses a device on which this build can run nothing.
inline void require_support(int device) { plan::choose_backend(Backend::automatic, hardware_of(device)); }

}  // namespace blockscale
