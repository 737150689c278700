// The arguments of the sm90 kernel. Groups, schedule and tensor maps all travel in the launch itself.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "plan/sm90_plan.hpp"

namespace blockscale::cuda::sm90 {

using namespace plan::sm90;
using plan::kOctet;
using plan::kOctetBytes;
using plan::kStageBlocks;

/// How bytes get into shared memory: the fastest way that their base and stride allow.
enum class Transport : std::uint8_t {
  tma,    ///< 16-byte aligned codes, or interleaved scales.
  async,  ///< 8-byte aligned codes, or 4-byte aligned plain scales.
  bytes,  ///< Anything.
};

struct Weights {
  const std::uint8_t* codes;
  const std::uint8_t* scales;
  std::int64_t code_stride;
  std::int64_t scale_stride;
  ScaleLayout scale_layout;
  Transport code_transport;
  Transport scale_transport;
};

/// A Factor of one matrix.
struct RowFactor {
  const float* data;
  std::int64_t stride;
  float value;
};

struct Output {
  void* data;
  std::int64_t stride;
  DType dtype;
  bool paired;  ///< N is even and every row is aligned to two elements.
  bool direct;  ///< It is also 16-bit, and all tokens have one global scale.
  RowFactor alpha;
  RowFactor token_scale;
  RowFactor weight_scale;
};

struct GroupParams {
  Tiling tiling;
  std::int32_t tokens;
  std::int32_t weight_rows;
  std::int32_t blocks;  ///< Along K.
  const std::byte* expanded;
  Weights weights;
  Output output;
};

struct Params {
  /// An earlier launch has already waited for the expansion, and this one need not wait for that launch.
  bool continues_pass;
  /// Whatever follows waits for this launch, so it may start at once.
  bool ends_pass;
  plan::Schedule schedule;
  std::array<SharedLayout, plan::Schedule::kMaxTeams> layouts;
  std::array<GroupParams, plan::kMaxGroups> groups;
  std::array<CUtensorMap, plan::kMaxGroups> code_maps;
};

/// Lets the kernel use its shared memory on the current device.
cudaError_t configure_kernel();

void launch_kernel(const Params& params, cudaStream_t stream);

}  // namespace blockscale::cuda::sm90
