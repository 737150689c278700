// Turns groups and their plan into the kernel's arguments.
#include "cuda/common/expand.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/cuda.hpp"
#include "cuda/sm90/params.hpp"

namespace blockscale::cuda {
namespace sm90 {
namespace {

bool rows_aligned(const Strided<const std::uint8_t>& rows, int bytes) {
  return is_aligned(rows.data, bytes) && rows.row_stride % bytes == 0;
}

Weights describe_weights(const QuantizedView& q, int tile_rows, CUtensorMap& map) {
  Weights weights{q.codes.data,   q.scales.data,    q.codes.row_stride, q.scales.row_stride,
                  q.scale_layout, Transport::bytes, Transport::bytes};
  const ByteMatrix codes{q.shape.cols / Nvfp4::kBlock * Nvfp4::kBlockBytes, q.shape.rows};
  if (suits_tma(q.codes.data, codes, q.codes.row_stride)) {
    weights.code_transport = Transport::tma;
    encode_tensor_map(map, q.codes.data, codes, q.codes.row_stride, {kStageRowBytes, tile_rows});
  } else if (rows_aligned(q.codes, Nvfp4::kBlockBytes)) {
    weights.code_transport = Transport::async;
  }
  if (q.scale_layout == ScaleLayout::interleaved) {
    if (q.shape.cols > 0 && is_aligned(q.scales.data, 16)) weights.scale_transport = Transport::tma;
  } else if (rows_aligned(q.scales, Interleaved::kBlocks)) {
    weights.scale_transport = Transport::async;
  }
  return weights;
}

RowFactor describe_factor(const Factor& factor) {
  return {factor.array.data, factor.array.data == nullptr ? 0 : factor.array.row_stride, factor.value};
}

Output describe_output(const Group& group) {
  const DenseOutput& out = group.out;
  const bool paired = out.shape.cols % 2 == 0 && out.row_stride % 2 == 0 &&
                      is_aligned(out.data, std::int64_t{2} * element_bytes(out.dtype));
  const RowFactor token_scale = describe_factor(group.a.global_scale);
  const bool direct = paired && out.dtype != DType::float32 && token_scale.stride == 0;
  return {out.data,    out.row_stride,
          out.dtype,   paired,
          direct,      describe_factor(group.alpha),
          token_scale, describe_factor(group.b.global_scale)};
}

}  // namespace
}  // namespace sm90

void sm90_gemm(std::span<const Group> groups, std::byte* expanded, const Context& context, const TileHint& hint) {
  using namespace sm90;
  const DeviceScope scope(context.device);
  auto* const stream = static_cast<cudaStream_t>(context.stream);
  const int multiprocessors = hardware(context.device).multiprocessors;
  expand(groups, expanded, stream);

  Params params;
  params.continues_pass = false;
  for_each_launch(groups, multiprocessors, hint, [&](std::span<const Group> launched, const Plan& plan) {
    params.schedule = plan.schedule;
    params.layouts = plan.layouts;
    for (std::size_t g = 0; g < launched.size(); ++g) {
      const Group& group = launched[g];
      const Tiling& tiling = plan.tilings[g];
      const auto [m, n, k] = problem_of(group);
      params.groups[g] = {tiling,
                          m,
                          n,
                          k / Nvfp4::kBlock,
                          expanded,
                          describe_weights(group.b, tiling.bands * kBandRows, params.code_maps[g]),
                          describe_output(group)};
      expanded += plan::expanded_bytes(group.a.shape);
    }
    params.ends_pass = &launched.back() == &groups.back();
    launch_kernel(params, stream);
    params.continues_pass = true;
  });
}

}  // namespace blockscale::cuda
