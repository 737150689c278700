#include "blockscale/device.hpp"

#include "api/hardware.hpp"
#include "cpu/cpu.hpp"
#include "cpu/parallel.hpp"

namespace blockscale {
namespace {

std::vector<Backend> backends_on(const plan::Hardware& hardware) {
  const std::span<const Backend> usable = plan::backends_for(hardware);
  return {usable.begin(), usable.end()};
}

}  // namespace

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> found{
      {kCpu, cpu::has_avx2() ? "CPU with AVX2" : "CPU", 0, cpu::thread_count(), backends_on({})}};
  for (int device = 0; device < cuda::device_count(); ++device) {
    const plan::Hardware gpu = cuda::hardware(device);
    found.push_back({device, cuda::product_name(device), gpu.compute_capability, gpu.multiprocessors, backends_on(gpu),
                     cuda::doubt(device)});
  }
  return found;
}

std::vector<Backend> built_backends() {
  std::vector<Backend> built = backends_on({});
  for (const Backend backend : cuda::built_backends()) built.push_back(backend);
  return built;
}

void init(int device) {
  require_support(device);
  if (device == kCpu) return;
  cuda::init(device);
  backend_for(Backend::automatic, {device});
}

std::string_view version() { return BLOCKSCALE_VERSION; }

}  // namespace blockscale
