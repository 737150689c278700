#include "plan/backend.hpp"

#include <algorithm>
#include <array>

#include "plan/refuse.hpp"

namespace blockscale::plan {

std::span<const Backend> backends_for(const Hardware& hardware) {
  static constexpr std::array kOnCpu{Backend::cpu, Backend::reference};
  static constexpr std::array<std::array<Backend, 2>, 3> kOnGpus{
      {{Backend::sm90, Backend::sm80}, {Backend::sm100, Backend::sm80}, {Backend::sm120, Backend::sm80}}};
  if (hardware.device == kCpu) return kOnCpu;
  if (hardware.compute_capability < 80 || !hardware.has_code) return {};
  for (const auto& both : kOnGpus) {
    if (both[0] == own_backend(hardware.compute_capability) && hardware.has_own_code) return both;
  }
  return std::span(kOnGpus[0]).last(1);
}

Backend choose_backend(Backend requested, const Hardware& hardware) {
  const std::span<const Backend> usable = backends_for(hardware);
  if (usable.empty()) {
    refuse("device ", device_name(hardware.device), " has compute capability ", hardware.compute_capability / 10, '.',
           hardware.compute_capability % 10,
           hardware.compute_capability < 80 ? "; expected 8.0 or later"
                                            : "; expected a build with that target in BLOCKSCALE_CUDA_ARCHS",
           ", or else data on the CPU");
  }
  if (requested == Backend::automatic) return usable.front();
  if (std::ranges::find(usable, requested) == usable.end()) {
    refuse("backend is '", name(requested), "', which cannot use data on ", device_name(hardware.device),
           "; expected '", name(usable.front()), "'");
  }
  return requested;
}

}  // namespace blockscale::plan
