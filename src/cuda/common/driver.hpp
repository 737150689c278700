// The functions of CUDA's driver that the library calls, and kernels as the driver knows them.
#pragma once

#include <cudaTypedefs.h>

#include "cuda/common/runtime.hpp"

namespace blockscale::cuda {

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
  PFN_cuCtxGetId_v12000 context_id = find<PFN_cuCtxGetId_v12000>("cuCtxGetId");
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

inline const Driver& driver() {
  static const Driver functions;
  return functions;
}

/// The driver numbers its errors as the runtime does.
inline void check_driver(CUresult status, const char* doing) { check(static_cast<cudaError_t>(status), doing); }

/// A kernel in one context.
struct Function {
  CUfunction handle = nullptr;
  /// The bytes before its argument in the driver's buffer, which align that. Unknown before CUDA 12.4.
  std::optional<std::size_t> padding = std::nullopt;
  bool waits = false;  ///< Its code has the instruction that waits for the previous kernel.
};

/// Asked in a DeviceScope.
Function function_of(const void* kernel);

}  // namespace blockscale::cuda
