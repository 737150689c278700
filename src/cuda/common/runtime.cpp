#include "cuda/common/runtime.hpp"

#include <cudaTypedefs.h>

#include <array>
#include <cstring>
#include <mutex>
#include <vector>

#include "cuda/blackwell/blackwell.hpp"
#include "cuda/built.hpp"
#include "cuda/common/expand.hpp"
#include "cuda/common/generic.hpp"
#include "cuda/common/slots.hpp"
#include "cuda/cuda.hpp"
#include "cuda/sm80/sm80.hpp"
#include "cuda/sm90/sm90.hpp"
#include "plan/refuse.hpp"

namespace blockscale::cuda {
namespace {

struct DeviceState {
  std::once_flag described;
  std::once_flag configured;
  plan::Hardware hardware;
  plan::Hardware with_clusters;
  bool kernels_wait = false;  ///< Its code has the instruction that waits for the previous kernel.
};

thread_local const DeviceState* current_state = nullptr;

DeviceState& state_of(int device) {
  static std::vector<DeviceState> states(device_count());
  if (device < 0 || device >= std::ssize(states)) {
    int count = 0;
    check(cudaGetDeviceCount(&count), "looking for a GPU");  // names the cause, such as an old driver
    refuse("device is ", device_name(device), "; expected one of the ", count, " GPUs present, or the CPU");
  }
  return states[device];
}

/// Fetched through the runtime, so that the library loads on machines that have no driver.
struct Driver {
  template <class Function>
  static Function find(const char* symbol, int version = 12000) {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion(symbol, &function, version, cudaEnableDefault), "looking for the driver");
    return reinterpret_cast<Function>(function);
  }

  static bool is_at_least(int version) {
    int present = 0;
    check(cudaDriverGetVersion(&present), "looking for the driver");
    return present >= version;
  }

  PFN_cuCtxGetCurrent_v4000 get_context = find<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  PFN_cuCtxSetCurrent_v4000 set_context = find<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
  PFN_cuTensorMapEncodeTiled_v12000 encode_tensor_map =
      find<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  /// Unlike the runtime's, it takes the size of the arguments.
  PFN_cuLaunchKernelEx_v11060 launch = find<PFN_cuLaunchKernelEx_v11060>("cuLaunchKernelEx");
  /// Null before CUDA 12.4.
  PFN_cuFuncGetParamInfo_v12040 locate_argument =
      is_at_least(12040) ? find<PFN_cuFuncGetParamInfo_v12040>("cuFuncGetParamInfo", 12040) : nullptr;
  PFN_cuStreamIsCapturing_v10000 is_capturing = find<PFN_cuStreamIsCapturing_v10000>("cuStreamIsCapturing");
  PFN_cuOccupancyMaxActiveClusters_v11070 resident_clusters =
      find<PFN_cuOccupancyMaxActiveClusters_v11070>("cuOccupancyMaxActiveClusters");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

/// The driver numbers its errors as the runtime does.
void check_driver(CUresult status, const char* doing) { check(static_cast<cudaError_t>(status), doing); }

/// A graph gets whole arguments. It is captured once, and whoever reads or edits its nodes expects those.
bool can_send_start(cudaStream_t stream) {
  return driver().locate_argument != nullptr && (stream == nullptr || !is_capturing(stream));
}

struct Launch {
  Launch(const void* kernel, const LaunchSize& size, cudaStream_t stream) {
    const auto& [blocks, threads, shared_bytes, cluster] = size;
    check(cudaGetFuncBySymbol(&function, kernel), "looking for a kernel");
    attributes[0].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[0].value.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[1].value.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
    const auto bytes = static_cast<unsigned>(shared_bytes);
    config = {blocks.x, blocks.y, blocks.z, threads.x, threads.y, threads.z, bytes, stream, attributes.data(), 0};
    if (current_state->kernels_wait) config.numAttrs = cluster > 1 ? 2 : 1;
  }

  void send_whole(const void* argument) const {
    void* arguments = const_cast<void*>(argument);
    check_driver(driver().launch(&config, function, &arguments, nullptr), "launching a kernel");
  }

  /// The driver copies a buffer as it is, so an argument that holds tensor maps must follow the padding that aligns it.
  void send_start(const void* argument, std::size_t bytes) const {
    constexpr std::size_t kMostBytes = 32764;  // that a kernel's arguments can have
    std::size_t padding = 0;
    std::size_t whole = 0;
    check_driver(driver().locate_argument(function, 0, &padding, &whole), "asking about a kernel");
    alignas(16) std::array<std::byte, kMostBytes> buffer;
    std::memcpy(&buffer[padding], argument, bytes);
    bytes += padding;
    std::array<void*, 5> extra{CU_LAUNCH_PARAM_BUFFER_POINTER, buffer.data(), CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes,
                               CU_LAUNCH_PARAM_END};
    check_driver(driver().launch(&config, function, nullptr, extra.data()), "launching a kernel");
  }

  CUfunction function = nullptr;
  std::array<CUlaunchAttribute, 2> attributes{};
  CUlaunchConfig config{};
};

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

DeviceScope::SavedContext::SavedContext() : restore_(driver().set_context) { driver().get_context(&context_); }

DeviceScope::DeviceScope(int device) : hardware_(state_of(device).with_clusters) {
  check(cudaSetDevice(device), "selecting the GPU");
  current_state = &state_of(device);
  std::call_once(state_of(device).configured, [device] {
    check(load_quantizers(), "loading the quantizers");
    check(configure_expansion(), "loading the expansion kernel");
    check(load_generic(), "loading the generic kernel");
    check(load_slot_kernels(), "loading the kernels around the experts");
    check(sm80::load_kernels(plan::own_backend(cuda::hardware(device).compute_capability) == Backend::sm90),
          "loading the mma.sync kernels");
    state_of(device).kernels_wait = ptx_version() >= 90;
    plan::Hardware& full = state_of(device).with_clusters = cuda::hardware(device);
    if (!full.has_own_code) return;
    const Backend own = plan::own_backend(full.compute_capability);
    if (plan::is_blackwell(own)) check(blackwell::load_kernels(own), "loading the native kernels");
    if constexpr (is_built(Backend::sm90)) {
      if (own != Backend::sm90) return;
      check(sm90::configure_kernels(), "loading the wide kernels");
      for (int size = 2; size <= plan::kMaxCluster; ++size) full.clusters[size] = sm90::resident_clusters(size);
    }
  });
}

bool is_capturing(cudaStream_t stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = driver().is_capturing(stream, &status);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
  check_driver(result, "asking about the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void launch_dependent(const void* kernel, const LaunchSize& size, KernelArgument argument, cudaStream_t stream) {
  const Launch launch(kernel, size, stream);
  if (!argument.used_bytes || !can_send_start(stream)) return launch.send_whole(argument.start);
  launch.send_start(argument.start, *argument.used_bytes);
}

int resident_clusters(const void* kernel, const LaunchSize& size) {
  int count = 0;
  const Launch launch(kernel, size, nullptr);
  check_driver(driver().resident_clusters(&count, launch.function, &launch.config), "asking about the GPU");
  return count;
}

void encode_tensor_map(CUtensorMap& map, const plan::ByteMatrices& matrices, const Box& box) {
  const auto& [base, size, row_stride, count, step] = matrices;
  const auto wide = [](std::int64_t value) { return static_cast<cuuint64_t>(value); };
  const int bits = box.padded_bits == 0 ? 8 : box.padded_bits;
  const CUtensorMapDataType type = bits == 8   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : bits == 6 ? CU_TENSOR_MAP_DATA_TYPE_16U6_ALIGN16B
                                               : CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B;
  const CUtensorMapSwizzle swizzle = box.row_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  const std::array extent{wide(size.row_bytes * 8 / bits), wide(size.rows), wide(count)};
  const std::array strides{wide(size.rows == 1 ? size.row_bytes : row_stride),
                           wide(count == 1 ? size.row_bytes : step)};
  const std::array box_extent{static_cast<cuuint32_t>(box.row_bytes), static_cast<cuuint32_t>(box.rows), 1U};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  const CUresult status = driver().encode_tensor_map(
      &map, type, 3, const_cast<void*>(base), extent.data(), strides.data(), box_extent.data(), steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, box.swizzled ? swizzle : CU_TENSOR_MAP_SWIZZLE_NONE,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error(concat("CUDA refused a tensor map with error ", status));
}

}  // namespace blockscale::cuda
