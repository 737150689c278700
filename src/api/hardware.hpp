// The planner's view of a call's device.
#pragma once

#include "cuda/cuda.hpp"

namespace blockscale {

inline plan::Hardware hardware_of(int device) { return device == kCpu ? plan::Hardware{} : cuda::hardware(device); }

/// The back end that serves a product.
inline Backend backend_for(Backend requested, const Context& context) {
  const Backend chosen = plan::choose_backend(requested, hardware_of(context.device));
  return plan::is_blackwell(chosen) ? cuda::vet(chosen, context) : chosen;
}

/// Refuses a device on which this build can run nothing.
inline void require_support(int device) { plan::choose_backend(Backend::automatic, hardware_of(device)); }

}  // namespace blockscale
