// Turns products and their plan into the wide kernel's arguments.
#include "cuda/common/expand.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/sm90/params.hpp"
#include "cuda/sm90/sm90.hpp"

namespace blockscale::cuda::sm90 {
namespace {

const void* kernel_of(Scheme scheme) {
  return plan::with_scheme(scheme, []<Scheme S> { return kernel<S>(); });
}

/// Fills in the map if TMA can read the codes.
Transport describe_codes(const Matrix& x, int box_rows, CUtensorMap& map) {
  const ByteMatrix box{kStageK / 8 * x.bits, box_rows};
  if (x.tiled) {
    const std::int64_t rows = round_up(std::int64_t{x.rows}, Tiled::kRows) * plan::stage_count(x.cols);
    encode_tensor_map(map, x.codes, {box.row_bytes, rows}, box.row_bytes, box);
    return Transport::tma;
  }
  const ByteMatrix codes{std::int64_t{x.cols} * x.bits / 8, x.rows};
  if (!suits_tma(x.codes, codes, x.code_stride)) {
    return rows_aligned(x.codes, x.code_stride, 8) ? Transport::async : Transport::bytes;
  }
  encode_tensor_map(map, x.codes, codes, x.code_stride, box);
  return Transport::tma;
}

Transport describe_scales(const Matrix& x) {
  if (x.interleaved) return is_aligned(x.scales, 16) ? Transport::tma : Transport::bytes;
  return rows_aligned(x.scales, x.scale_stride, 4) ? Transport::async : Transport::bytes;
}

void describe_output(const Product& product, bool exchanged, int cluster, GroupParams& group) {
  const Epilogue& epilogue = product.epilogue;
  const auto in_runs_of = [&](std::int64_t count) {
    return product.b.rows % count == 0 && epilogue.stride % count == 0 &&
           is_aligned(epilogue.out, count * element_bytes(epilogue.dtype));
  };
  group.paired = in_runs_of(2);
  group.direct = in_runs_of(exchanged ? 4 : 2) && cluster == 1 && epilogue.dtype != DType::float32 &&
                 epilogue.row_scale.data == nullptr;
  group.uniform = exchanged ? epilogue.b_scale.stride == 0 && epilogue.bias.data == nullptr
                            : epilogue.a_scale.stride == 0 && epilogue.row_scale.data == nullptr;
}

}  // namespace

cudaError_t configure_kernels() {
  for (int scheme = 0; scheme < plan::kSchemes; ++scheme) {
    cudaFuncSetAttribute(kernel_of(static_cast<Scheme>(scheme)), cudaFuncAttributeMaxDynamicSharedMemorySize,
                         kSharedBytes);
  }
  return cudaGetLastError();
}

int resident_clusters(int size) { return cuda::resident_clusters(kernel_of({}), {size, kThreads, kSharedBytes, size}); }

void launch(std::span<const Product> products, const plan::Route& route, const std::byte* expanded,
            const plan::Hardware& hardware, const GemmOptions& options, cudaStream_t stream) {
  Fp8Params params;  // the other kernels take only its first part
  const bool exchanged = plan::uses_fp8_cores(route.scheme);
  params.continues_pass = false;
  params.exchanged = exchanged;

  params.splits = route.splits ? 1 : 0;
  for_each_launch(products, route, hardware, options, [&](std::span<const Product> launched, const Plan& plan) {
    params.cluster = static_cast<std::uint8_t>(plan.cluster);
    params.has_token_flags =
        std::ranges::any_of(launched, [](const Product& product) { return is_mx(product.a.kind); });
    params.schedule = plan.schedule;
    params.layouts = plan.layouts;
    for (std::size_t g = 0; g < launched.size(); ++g) {
      GroupParams& group = params.groups[g];
      Product& product = group.product = launched[g];
      describe_output(product, exchanged, plan.cluster, group);
      if (exchanged) std::swap(product.a, product.b);
      group.tiling = plan.tilings[g];
      group.code_transport = describe_codes(product.b, kTileRows, params.code_maps[g]);
      group.scale_transport = describe_scales(product.b);
      group.expanded = expanded;
      group.token_flags = flags_of(expanded, product.a, route);
      if (route.expands) {
        expanded += plan::expanded_bytes(product.a, route);
      } else {
        group.token_transport = describe_codes(product.a, kFp8Box, params.token_maps[g]);
        // wgmma would need a fence after cp.async, which the warp that copies cannot give without waiting.
        for (Transport* transport : {&group.token_transport, &group.code_transport}) {
          if (*transport == Transport::async) *transport = Transport::bytes;
        }
      }
    }
    params.ends_pass = &launched.back() == &products.back();
    launch_dependent(kernel_of(route.scheme),
                     {plan.schedule.block_count * plan.cluster, kThreads, kSharedBytes, plan.cluster}, &params, stream);
    params.continues_pass = true;
  });
}

}  // namespace blockscale::cuda::sm90
