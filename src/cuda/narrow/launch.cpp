// Turns products into the narrow kernel's arguments.
#include <bit>

#include "cuda/common/expand.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/narrow/narrow.hpp"

namespace blockscale::cuda::narrow {
namespace {

using plan::Scheme;

const void* kernel_of(Scheme scheme, bool splits, int octets) {
  return plan::with_scheme(scheme, [&]<Scheme S> {
    // One loop serves E4M3 weights with any kind of scale.
    constexpr Scheme kLoop = !plan::decodes_fp8_blocks(S) ? std::min(S, Scheme::fp8_plain)
                             : plan::uses_fp16(S)         ? Scheme::e4m3_f16
                                                          : Scheme::e4m3_bf16;
    return kernel<kLoop>(splits, octets);
  });
}

/// `expansion` is the shape of what was expanded, if anything was.
GroupParams describe(const Product& product, const plan::Route& route, const std::byte* expanded,
                     const Matrix& expansion, std::uint32_t first_block) {
  if (!route.expands) return {product, product.a.codes, product.a.code_stride, nullptr, first_block};
  return {product, reinterpret_cast<const std::uint8_t*>(expanded),
          std::int64_t{2} * plan::stage_count(expansion.cols) * plan::kStageK, flags_of(expanded, expansion, route),
          first_block};
}

void run(const Params& params, const plan::Route& route, std::int64_t blocks, int tokens, cudaStream_t stream) {
  const int octets = ceil_div(tokens, plan::kOctet);
  launch_dependent(
      kernel_of(route.scheme, route.splits, octets),
      {static_cast<int>(blocks), 32 * kWarps, shared_bytes(route.scheme, octets), static_cast<int>(params.cluster)},
      &params, stream);
}

}  // namespace

cudaError_t load_kernels() {
  for (int index = 0; index < plan::kSchemes; ++index) {
    const auto scheme = static_cast<Scheme>(index);
    for (const bool splits : {false, true}) {
      for (const int octets : {1, 2}) {
        if (const void* kernel = kernel_of(scheme, splits, octets)) {
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes(scheme, octets));
        }
      }
    }
  }
  return cudaGetLastError();
}

void launch(std::span<const Product> products, const plan::Route& route, const std::byte* expanded,
            const std::optional<QuantizingInput>& quantizing, const plan::Hardware& hardware, cudaStream_t stream) {
  plan::for_each_share(products, [&](std::span<const Product> launched) {
    const int warps_a_tile = plan::narrow::warps_a_tile(launched, 1, hardware);
    Params params;
    params.share_shift = std::countr_zero<unsigned>(warps_a_tile);
    params.block_ends.fill(~0U);
    const plan::narrow::Quantizing shared = plan::narrow::share_quantizing(launched);
    if (quantizing) {
      params.quantizes = true;
      params.cluster = shared.cluster;
      params.copies = shared.copies;
      params.token_step = shared.copy_bytes;
      params.quantizing = *quantizing;
      params.by_row_runs = Divisor::of(launched[0].a.cols / kRunLength);
    }
    std::uint32_t blocks = 0;
    int tokens = 0;
    for (std::size_t g = 0; g < launched.size(); ++g) {
      const Product& product = launched[g];
      params.groups[g] = describe(product, route, expanded, product.a, blocks);
      if (quantizing) {
        params.groups[g].tokens = reinterpret_cast<const std::uint8_t*>(expanded);
        params.groups[g].token_stride = std::int64_t{2} * product.a.cols;
      }
      expanded += quantizing ? shared.bytes() : plan::expanded_bytes(product.a, route);
      params.block_ends[g] = blocks +=
          round_up(ceil_div(product.b.rows, plan::narrow::block_rows(warps_a_tile)), params.cluster);
      tokens = std::max(tokens, product.a.rows);
    }
    run(params, route, blocks, tokens, stream);
  });
}

void launch(const plan::RoutedPlan& plan, const std::byte* expanded, const plan::Hardware& hardware,
            cudaStream_t stream) {
  const auto& [product, experts] = plan.routed;
  const plan::narrow::Strips strips = plan::narrow::strips_of(plan.routed, plan.expected_rows);
  const int warps_a_tile = plan::narrow::warps_a_tile({&product, 1}, strips.likely, hardware);
  Params params;
  params.share_shift = std::countr_zero<unsigned>(warps_a_tile);
  params.groups[0] = describe(product, plan.route, expanded, plan.expansion(), 0);
  params.experts = experts;
  params.expanded_rows_apart = plan.expanded_rows_apart();
  params.token_step = plan.route.expands ? params.expanded_rows_apart * params.groups[0].token_stride : experts.a.codes;
  params.strip_blocks = ceil_div(product.b.rows, plan::narrow::block_rows(warps_a_tile));
  params.by_strip_blocks = Divisor::of(params.strip_blocks);
  run(params, plan.route, strips.most * params.strip_blocks, strips.tokens, stream);
}

}  // namespace blockscale::cuda::narrow
