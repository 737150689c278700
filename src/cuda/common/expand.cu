#include "cuda/common/decode_nvfp4.cuh"
#include "cuda/common/expand.hpp"
#include "cuda/common/ptx.cuh"
#include "cuda/common/runtime.hpp"
#include "format/item.hpp"
#include "format/scale_layout.hpp"
#include "plan/expansion.hpp"

namespace blockscale::cuda {
namespace {

using plan::kOctet;
using plan::kOctetBytes;
using plan::kStageBlocks;

// One of these blocks fits in the registers that the product's block leaves, so the two kernels can overlap.
constexpr int kWarps = 4;
constexpr int kRegisters = 32;
constexpr int kGroupsPerLaunch = 16;

struct Source {
  const std::uint8_t* codes;
  const std::uint8_t* scales;
  std::int64_t code_stride;
  std::int64_t scale_stride;
  std::byte* to;
  std::int32_t rows;
  std::int32_t blocks;
  std::uint32_t stages;
  std::uint32_t first_task;
  ScaleLayout scale_layout;
  bool aligned;  ///< Every pair of blocks is whole, and its codes and its scales are one load each.
};

/// A task is one stage of one octet, and one warp's work.
struct Params {
  std::array<std::uint32_t, kGroupsPerLaunch> task_ends;
  std::array<Source, kGroupsPerLaunch> sources;
};

/// Lane l has two blocks of row l / 4, as it has of a weight row in the product, and decodes them with the same code.
/// So each register that it makes is its word of one of the 8x8 matrices that the tensor cores read.
__global__ __maxnreg__(kRegisters) void expand_nvfp4(const __grid_constant__ Params params) {
  const unsigned task = blockIdx.x * kWarps + __shfl_sync(~0U, threadIdx.x / 32, 0);
  unsigned group = 0;
#pragma unroll
  for (const std::uint32_t end : params.task_ends) group += task >= end ? 1 : 0;
  if (group == kGroupsPerLaunch) return;

  const Source& source = params.sources[group];
  const unsigned lane = threadIdx.x % 32;
  const unsigned octet = (task - source.first_task) / source.stages;
  const unsigned stage = (task - source.first_task) % source.stages;
  const auto row = static_cast<int>(octet * kOctet + lane / 4);
  const auto block = static_cast<int>(stage * kStageBlocks + lane % 4 * 2);
  const std::uint8_t* codes = source.codes + row * source.code_stride + block * Nvfp4::kBlockBytes;
  const std::uint8_t* scales =
      source.scales + scale_offset(source.scale_layout, source.scale_stride, row, block, source.blocks);
  const int present = row < source.rows ? source.blocks - block : 0;

  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  PackedPair packed{};
  if (present > 0 && source.aligned) {
    packed = {*reinterpret_cast<const uint4*>(codes), *reinterpret_cast<const std::uint16_t*>(scales)};
  } else if (present > 0) {
    const auto first = load_item<uint2>(codes);
    const auto second = present > 1 ? load_item<uint2>(codes + Nvfp4::kBlockBytes) : uint2{};
    packed = {{first.x, first.y, second.x, second.y}, scales[0] | (present > 1 ? scales[1] * 256U : 0U)};
  }

  const BlockPair pair(packed);
  const std::int64_t place = std::int64_t{stage} * ceil_div(source.rows, kOctet) + octet;
  auto* const to = reinterpret_cast<std::uint32_t*>(source.to + place * kOctetBytes) + lane;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const auto values = bits_as<std::array<std::uint32_t, 4>>(pair.decode(word));
#pragma unroll
    for (int i = 0; i < 4; ++i) to[(word * 4 + i) * 32] = values[i];
  }
}

Source describe(const QuantizedView& a, std::byte* to, std::uint32_t first_task) {
  const std::int64_t blocks = a.shape.cols / Nvfp4::kBlock;
  const bool even_scales =
      is_aligned(a.scales.data, 2) && (a.scale_layout == ScaleLayout::interleaved || a.scales.row_stride % 2 == 0);
  const bool aligned = blocks % 2 == 0 && even_scales && is_aligned(a.codes.data, 16) && a.codes.row_stride % 16 == 0;
  return {a.codes.data,
          a.scales.data,
          a.codes.row_stride,
          a.scales.row_stride,
          to,
          static_cast<std::int32_t>(a.shape.rows),
          static_cast<std::int32_t>(blocks),
          static_cast<std::uint32_t>(plan::stage_count(a.shape.cols)),
          first_task,
          a.scale_layout,
          aligned};
}

}  // namespace

cudaError_t configure_expansion() {
  // Kernels share a multiprocessor only if they agree on how its memory is split between L1 and shared memory.
  return cudaFuncSetAttribute(expand_nvfp4, cudaFuncAttributePreferredSharedMemoryCarveout,
                              cudaSharedmemCarveoutMaxShared);
}

void expand(std::span<const Group> groups, std::byte* to, cudaStream_t stream) {
  while (!groups.empty()) {
    const std::size_t count = std::min<std::size_t>(groups.size(), kGroupsPerLaunch);
    Params params{};
    std::uint32_t tasks = 0;  // each writes 2 KB of a workspace that exists, so 32 bits count them
    for (std::size_t g = 0; g < kGroupsPerLaunch; ++g) {
      if (g < count) {
        const std::int64_t bytes = plan::expanded_bytes(groups[g].a.shape);
        params.sources[g] = describe(groups[g].a, to, tasks);
        tasks += static_cast<std::uint32_t>(bytes / kOctetBytes);
        to += bytes;
      }
      params.task_ends[g] = tasks;
    }
    launch_dependent(reinterpret_cast<const void*>(expand_nvfp4),
                     {static_cast<int>(ceil_div(tasks, kWarps)), 32 * kWarps, 0}, &params, stream);
    groups = groups.subspan(count);
  }
}

}  // namespace blockscale::cuda
