// Each device's guard, and what it asks of CUDA.
#include "plan/guard.hpp"

#include <cstdio>
#include <vector>

#include "cuda/blackwell/compare.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/cuda.hpp"
#include "plan/refuse.hpp"

namespace blockscale::cuda {
namespace {

plan::Guard& guard_of(int device) {
  static std::vector<plan::Guard> guards(device_count());
  return guards.at(device);
}

}  // namespace

Backend vet(Backend native, const Context& context) {
  plan::Guard& guard = guard_of(context.device);
  if (guard.has_passed()) return native;
  const auto warn = [&](const std::string& text) {
    std::fputs(concat("blockscale: warning: on ", device_name(context.device), ", ", text, '\n').c_str(), stderr);
  };
  const auto captures = [&] {
    const DeviceScope scope(context.device);
    return is_capturing(static_cast<cudaStream_t>(context.stream));
  };
  return guard.vet(native, {captures, [&] { return blackwell::compare_with_sm80(native, context.device); }, warn});
}

std::string doubt(int device) { return guard_of(device).doubt(); }

}  // namespace blockscale::cuda
