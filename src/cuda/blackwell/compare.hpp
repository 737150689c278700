// The check that a device's native back end must pass before it serves a call.
#pragma once

#include <string>

#include "plan/backend.hpp"

namespace blockscale::cuda::blackwell {

/// Multiplies small matrices on `native` and on sm80, and names the pairs of formats whose results differ. It waits
/// only for a stream of its own, and leaves other threads' captures intact.
std::string compare_with_sm80(Backend native, int device);

}  // namespace blockscale::cuda::blackwell
