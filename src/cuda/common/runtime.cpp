#include "cuda/common/runtime.hpp"

#include <array>
#include <atomic>
#include <mutex>
#include <vector>

#include "cuda/blackwell/blackwell.hpp"
#include "cuda/built.hpp"
#include "cuda/common/driver.hpp"
#include "cuda/common/expand.hpp"
#include "cuda/common/generic.hpp"
#include "cuda/common/slots.hpp"
#include "cuda/cuda.hpp"
#include "cuda/sm80/sm80.hpp"
#include "cuda/sm90/sm90.hpp"
#include "plan/refuse.hpp"

namespace blockscale::cuda {
namespace {

/// No two contexts share one, not even a device's before and after a reset.
using ContextId = unsigned long long;
constexpr ContextId kNoContext = ~ContextId{0};

struct DeviceState {
  std::once_flag described;
  std::once_flag configured;
  plan::Hardware hardware;
  plan::Hardware with_clusters;
  std::atomic<ContextId> context = kNoContext;  ///< The last that it was seen to have, once configured.
  bool kernels_wait = false;                    ///< Its code has the instruction that waits for the previous kernel.
};

DeviceState& state_of(int device) {
  static std::vector<DeviceState> states(device_count());
  if (device < 0 || device >= std::ssize(states)) {
    int count = 0;
    check(cudaGetDeviceCount(&count), "looking for a GPU");  // names the cause, such as an old driver
    refuse("device is ", device_name(device), "; expected one of the ", count, " GPUs present, or the CPU");
  }
  return states[device];
}

/// The device of the thread's DeviceScope.
struct Current {
  const DeviceState* state;
  ContextId context;
};

thread_local Current current;

Function look_up(const void* kernel) {
  Function function{.waits = current.state->kernels_wait};
  check(cudaGetFuncBySymbol(&function.handle, kernel), "looking for a kernel");
  if (driver().locate_argument == nullptr) return function;
  std::size_t size = 0;
  check_driver(driver().locate_argument(function.handle, 0, &function.padding.emplace(), &size),
               "asking about a kernel");
  return function;
}

/// That of the portable kernels on the current device.
int ptx_version() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, sm80::kernel<plan::Scheme::nvfp4_f16>({}, plan::kOctet)),
        "asking about a kernel");
  return attributes.ptxVersion;
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "asking about the GPU");
  return value;
}

/// Once for each device, which is current.
void configure(int device, DeviceState& state) {
  check(load_quantizers(), "loading the quantizers");
  check(configure_expansion(), "loading the expansion kernel");
  check(load_generic(), "loading the generic kernel");
  check(load_slot_kernels(), "loading the kernels around the experts");
  check(sm80::load_kernels(plan::own_backend(cuda::hardware(device).compute_capability) == Backend::sm90),
        "loading the mma.sync kernels");
  state.kernels_wait = ptx_version() >= 90;
  plan::Hardware& full = state.with_clusters = cuda::hardware(device);
  if (!full.has_own_code) return;
  const Backend own = plan::own_backend(full.compute_capability);
  if (plan::is_blackwell(own)) check(blackwell::load_kernels(own), "loading the native kernels");
  if constexpr (is_built(Backend::sm90)) {
    if (own != Backend::sm90) return;
    check(sm90::configure_kernels(), "loading the wide kernels");
    for (int size = 2; size <= plan::kMaxCluster; ++size) full.clusters[size] = sm90::resident_clusters(size);
  }
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or a later launch would report it again
  throw std::runtime_error(concat("CUDA failed while ", doing, ": ", cudaGetErrorString(status)));
}

std::vector<Backend> built_backends() {
  std::vector<Backend> built{Backend::sm120, Backend::sm100, Backend::sm90, Backend::sm80};
  std::erase_if(built, [](Backend backend) { return !is_built(backend); });
  return built;
}

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

std::string product_name(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "asking about the GPU");
  return properties.name;
}

plan::Hardware hardware(int device) {
  DeviceState& state = state_of(device);
  std::call_once(state.described, [&] {
    const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
    const int minor = attribute(cudaDevAttrComputeCapabilityMinor, device);
    state.hardware = {device, blackwell::planned_capability(10 * major + minor),
                      attribute(cudaDevAttrMultiProcessorCount, device)};
    state.hardware.has_code = has_code_for(major);
    state.hardware.has_own_code = is_built(plan::own_backend(state.hardware.compute_capability));
  });
  return state.hardware;
}

plan::Hardware hardware_with_clusters(int device) { return DeviceScope(device).hardware(); }

void init(int device) { const DeviceScope scope(device); }

DeviceScope::SavedContext::SavedContext(CUcontext context) : restore_(driver().set_context), context_(context) {}

DeviceScope::DeviceScope(int device) : hardware_(state_of(device).with_clusters) {
  DeviceState& state = state_of(device);
  current.state = &state;
  CUcontext before = nullptr;
  driver().get_context(&before);
  const bool has_context = before != nullptr && driver().context_id(before, &current.context) == CUDA_SUCCESS;
  if (has_context && current.context == state.context) return;
  saved_.emplace(before);
  check(cudaSetDevice(device), "selecting the GPU");
  check_driver(driver().context_id(nullptr, &current.context), "asking about the GPU");
  std::call_once(state.configured, configure, device, state);
  state.context = current.context;
}

Function function_of(const void* kernel) {
  struct Entry {
    const void* kernel = nullptr;
    ContextId context = 0;
    Function function;
  };
  // Asking CUDA again would add a tenth to each launch.
  thread_local std::array<Entry, 32> entries;
  thread_local std::size_t made = 0;
  const ContextId context = current.context;
  for (const Entry& entry : entries) {
    if (entry.kernel == kernel && entry.context == context) return entry.function;
  }
  const Entry found{kernel, context, look_up(kernel)};
  return (entries[made++ % entries.size()] = found).function;
}

}  // namespace blockscale::cuda
