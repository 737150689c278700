#include "plan/backend.hpp"

#include <algorithm>
#include <array>

#include "plan/refuse.hpp"

namespace blockscale::plan {

std::span<const Backend> backends_for(const Hardware& hardware) {
  static constexpr std::array kOnCpu{Backend::cpu, Backend::reference};
  static constexpr std::array kOnHopper{Backend::sm90};
  if (hardware.device == kCpu) return kOnCpu;
  if (hardware.compute_capability == 90) return kOnHopper;
  return {};
}

Backend choose_backend(Backend requested, const Hardware& hardware) {
  const std::span<const Backend> usable = backends_for(hardware);
  if (usable.empty()) {
    refuse("device ", device_name(hardware.device), " has compute capability ", hardware.compute_capability / 10, '.',
           hardware.compute_capability % 10, "; expected 9.0 (H100, H200), or else data on the CPU");
  }
  if (requested == Backend::automatic) return usable.front();
  if (std::ranges::find(usable, requested) == usable.end()) {
    refuse("backend is '", name(requested), "', which cannot use data on ", device_name(hardware.device),
           "; expected '", name(usable.front()), "'");
  }
  return requested;
}

}  // namespace blockscale::plan
