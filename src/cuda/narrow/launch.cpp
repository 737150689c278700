// Turns products into the narrow kernel's arguments.
#include <bit>

#include "cuda/common/expand.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/narrow/narrow.hpp"

namespace blockscale::cuda::narrow {
namespace {

using plan::Scheme;

const void* kernel_of(Scheme scheme, TokenForm form, int octets) {
  return plan::with_scheme(scheme, [&]<Scheme S> {
    // One loop serves E4M3 weights with any kind of scale.
    constexpr Scheme kLoop = !plan::decodes_fp8_blocks(S) ? std::min(S, Scheme::fp8_plain)
                             : plan::uses_fp16(S)         ? Scheme::e4m3_f16
                                                          : Scheme::e4m3_bf16;
    return kernel<kLoop>(form, octets);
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

void run(const Params& params, const plan::Route& route, bool quantizes, std::int64_t blocks, int tokens,
         cudaStream_t stream) {
  const int octets = ceil_div(tokens, plan::kOctet);
  const TokenForm form = quantizes ? TokenForm::quantizing : route.splits ? TokenForm::split : TokenForm::plain;
  launch_dependent(kernel_of(route.scheme, form, octets),
                   {static_cast<int>(blocks), 32 * kWarps, shared_bytes(route.scheme, octets)}, &params, stream);
}

}  // namespace

cudaError_t load_kernels() {
  for (int index = 0; index < plan::kSchemes; ++index) {
    const auto scheme = static_cast<Scheme>(index);
    for (const TokenForm form : {TokenForm::plain, TokenForm::split, TokenForm::quantizing}) {
      for (const int octets : {1, 2}) {
        if (const void* kernel = kernel_of(scheme, form, octets)) {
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
    if (quantizing) params.quantizing = *quantizing;
    std::uint32_t blocks = 0;
    int tokens = 0;
    for (std::size_t g = 0; g < launched.size(); ++g) {
      const Product& product = launched[g];
      params.groups[g] = describe(product, route, expanded, product.a, blocks);
      expanded += plan::expanded_bytes(product.a, route);
      params.block_ends[g] = blocks += ceil_div(product.b.rows, plan::narrow::block_rows(warps_a_tile));
      tokens = std::max(tokens, product.a.rows);
    }
    run(params, route, quantizing.has_value(), blocks, tokens, stream);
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
  run(params, plan.route, false, strips.most * params.strip_blocks, strips.tokens, stream);
}

}  // namespace blockscale::cuda::narrow
