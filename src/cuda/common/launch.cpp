// Launches and tensor maps, which go straight to the driver.
#include <array>

#include "cuda/common/driver.hpp"
#include "plan/refuse.hpp"

namespace blockscale::cuda {
namespace {

struct Launch {
  Launch(const void* kernel, const LaunchSize& size, cudaStream_t stream) : function(function_of(kernel)) {
    const auto& [blocks, threads, shared_bytes, cluster] = size;
    attributes[0].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[0].value.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[1].value.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
    const auto bytes = static_cast<unsigned>(shared_bytes);
    config = {blocks.x, blocks.y, blocks.z, threads.x, threads.y, threads.z, bytes, stream, attributes.data(), 0};
    if (function.waits) config.numAttrs = cluster > 1 ? 2 : 1;
  }

  void send_whole(const void* argument) const {
    void* arguments = const_cast<void*>(argument);
    check_driver(driver().launch(&config, function.handle, &arguments, nullptr), "launching a kernel");
  }

  /// The driver copies these bytes as they are.
  void send(const std::byte* buffer, std::size_t bytes) const {
    std::array<void*, 5> extra{CU_LAUNCH_PARAM_BUFFER_POINTER, const_cast<std::byte*>(buffer),
                               CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, CU_LAUNCH_PARAM_END};
    check_driver(driver().launch(&config, function.handle, nullptr, extra.data()), "launching a kernel");
  }

  Function function;
  std::array<CUlaunchAttribute, 2> attributes{};
  CUlaunchConfig config{};
};

}  // namespace

bool is_capturing(cudaStream_t stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = driver().is_capturing(stream, &status);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
  check_driver(result, "asking about the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void launch_dependent(const void* kernel, const LaunchSize& size, KernelArgument argument, cudaStream_t stream) {
  const Launch launch(kernel, size, stream);
  const std::optional<std::size_t> padding = launch.function.padding;
  // A graph gets whole arguments. It is captured once, and whoever reads or edits its nodes expects those.
  if (!argument.used_bytes || !padding || *padding > argument.room || (stream != nullptr && is_capturing(stream)))
    return launch.send_whole(argument.start);
  launch.send(static_cast<const std::byte*>(argument.start) - *padding, *padding + *argument.used_bytes);
}

int resident_clusters(const void* kernel, const LaunchSize& size) {
  int count = 0;
  const Launch launch(kernel, size, nullptr);
  check_driver(driver().resident_clusters(&count, launch.function.handle, &launch.config), "asking about the GPU");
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
