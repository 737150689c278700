// Turns products into the mma.sync kernel's arguments.
#include <bit>

#include "cuda/built.hpp"
#include "cuda/common/expand.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/sm80/sm80.hpp"

namespace blockscale::cuda::sm80 {
namespace {

using plan::Conversion;
using plan::Scheme;

/// Null if there is none.
const void* kernel_of(const plan::Route& route, const Block& block) {
  return plan::with_scheme(route.scheme, [&]<Scheme S> {
    // One loop serves E4M3 weights with any kind of scale.
    constexpr Scheme kLoop = !plan::decodes_fp8_blocks(S) ? std::min(S, Scheme::fp8_plain)
                             : plan::uses_fp16(S)         ? Scheme::e4m3_f16
                                                          : Scheme::e4m3_bf16;
    if constexpr (is_built(Backend::sm90) && plan::can_convert_narrowly(S)) {
      if (route.conversion == Conversion::held || route.conversion == Conversion::rounded)
        return converting_kernel<S>(route.conversion);
    }
    return kernel<kLoop>(route, block.tokens);
  });
}

/// `expansion` is the shape of what was expanded, if anything was. The caller sets the blocks.
GroupParams describe(const Product& product, const plan::Route& route, const std::byte* expanded,
                     const Matrix& expansion) {
  GroupParams group{product,
                    product.a.codes,
                    product.a.code_stride,
                    nullptr,
                    0,
                    plan::can_stream(product.a),
                    plan::can_stream(product.b),
                    {}};
  if (!route.expands) return group;
  group.tokens = reinterpret_cast<const std::uint8_t*>(expanded);
  group.token_stride = std::int64_t{2} * plan::stage_count(expansion.cols) * plan::kStageK;
  group.token_flags = flags_of(expanded, expansion, route);
  return group;
}

void run(Params& params, std::size_t groups, const plan::Route& route, const Block& block, std::int64_t blocks,
         cudaStream_t stream) {
  params.share_shift = std::countr_zero<unsigned>(block.warps_a_tile);
  params.cluster_shift = std::countr_zero<unsigned>(block.cluster);
  launch_dependent(kernel_of(route, block),
                   {dim3(blocks), dim3(32 * block.warps), shared_bytes(route, block), block.cluster},
                   {params, params.groups.data() + groups}, stream);
}

}  // namespace

cudaError_t load_kernels(bool on_hopper) {
  const auto allow = [](const plan::Route& route, const Block& block) {
    if (const void* kernel = kernel_of(route, block))
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes(route, block));
  };
  for (int index = 0; index <= static_cast<int>(Scheme::fp8_plain); ++index) {
    const auto scheme = static_cast<Scheme>(index);
    for (const int tokens : {plan::kOctet, plan::kNarrowTokens, kTiledTokens}) {
      for (const bool splits : {false, true}) allow({{}, scheme, false, splits}, {tokens, 1});
      allow({{}, scheme, false, false, {}, Conversion::widened}, {tokens, 1});
      if (!is_built(Backend::sm90) || !on_hopper || tokens != plan::kOctet || !plan::can_convert_narrowly(scheme))
        continue;
      for (const Conversion conversion : {Conversion::held, Conversion::rounded})
        allow({{}, scheme, false, false, {}, conversion}, {.tokens = tokens, .warps_a_tile = 1, .lines = kMostLines});
    }
  }
  return cudaGetLastError();
}

void launch(std::span<const Product> products, const plan::Route& route, const std::byte* expanded,
            const std::optional<QuantizingInput>& quantizing, const plan::Hardware& hardware, cudaStream_t stream) {
  plan::for_each_share(products, [&](std::span<const Product> launched) {
    const Block block = block_of(launched, route, hardware);
    Params params;
    params.block_ends.fill(~0U);
    params.quantizes = quantizing.has_value();
    params.continues_pass = launched.data() != products.data();
    if (quantizing) params.quantizing = *quantizing;
    std::uint32_t blocks = 0;
    for (std::size_t g = 0; g < launched.size(); ++g) {
      const Product& product = launched[g];
      GroupParams& group = params.groups[g] = describe(product, route, expanded, product.a);
      expanded += plan::expanded_bytes(product.a, route);
      group.order = plan::TileOrder::of(ceil_div(product.a.rows, block.tokens), block.bands(product.b.rows));
      group.first_block = blocks;
      params.block_ends[g] = blocks += group.order.a_parts * group.order.b_parts;
    }
    run(params, launched.size(), route, block, blocks, stream);
  });
}

void launch(const plan::RoutedPlan& plan, const std::byte* expanded, const plan::Hardware& hardware,
            cudaStream_t stream) {
  const Product& product = plan.routed.product;
  const Experts& experts = plan.routed.experts;
  const Block block = block_of(plan.routed, plan.route.kernel, plan.expected_rows, hardware);
  Params params;
  GroupParams& group = params.groups[0] = describe(product, plan.route, expanded, plan.expansion());
  const Product second = part_of(product, experts, 1);  // if two neighbours are aligned, all experts are
  group.aligned_tokens &= plan::can_stream(second.a);
  group.aligned_weights &= plan::can_stream(second.b);
  group.order = plan::TileOrder::of(1, block.bands(product.b.rows));
  params.experts = experts;
  params.sizes_are_early = plan.routed.sizes_are_early || plan.route.expands;
  params.expanded_rows_apart = plan.expanded_rows_apart();
  params.token_step = plan.route.expands ? params.expanded_rows_apart * group.token_stride : experts.a.codes;
  params.tail = block.tail;
  run(params, 1, plan.route, block, most_strips(plan.routed, block.tokens) * group.order.b_parts + block.tail.added(),
      stream);
}

}  // namespace blockscale::cuda::sm80
