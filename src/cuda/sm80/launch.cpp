// Turns products into the mma.sync kernel's arguments.
#include <bit>

#include "cuda/common/expand.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/sm80/sm80.hpp"

namespace blockscale::cuda::sm80 {
namespace {

using plan::Scheme;

const void* kernel_of(Scheme scheme, bool splits, int tokens) {
  return plan::with_scheme(scheme, [&]<Scheme S> {
    // One loop serves E4M3 weights with any kind of scale.
    constexpr Scheme kLoop = !plan::decodes_fp8_blocks(S) ? std::min(S, Scheme::fp8_plain)
                             : plan::uses_fp16(S)         ? Scheme::e4m3_f16
                                                          : Scheme::e4m3_bf16;
    return kernel<kLoop>(splits, tokens);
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

/// Returns the workspace of each product.
std::int64_t describe_sharing(std::span<const Product> products, Params& params) {
  const Quantizing shared = share_quantizing(products);
  params.copies = shared.copies;
  params.token_step = shared.copy_bytes;
  params.by_row_runs = Divisor::of(products[0].a.cols / kRunLength);
  return shared.bytes();
}

void run(Params& params, const plan::Route& route, const Block& block, std::int64_t blocks, cudaStream_t stream) {
  params.share_shift = std::countr_zero<unsigned>(block.warps_a_tile);
  launch_dependent(kernel_of(route.scheme, route.splits, block.tokens),
                   {dim3(blocks), dim3(32 * block.warps), shared_bytes(route.scheme, block.tokens, block.warps),
                    static_cast<int>(params.cluster)},
                   &params, stream);
}

}  // namespace

cudaError_t load_kernels() {
  for (int index = 0; index < plan::kSchemes; ++index) {
    const auto scheme = static_cast<Scheme>(index);
    for (const bool splits : {false, true}) {
      for (const int tokens : {plan::kOctet, plan::kNarrowTokens, kTiledTokens}) {
        if (const void* kernel = kernel_of(scheme, splits, tokens)) {
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_bytes(scheme, tokens, most_warps(tokens)));
        }
      }
    }
  }
  return cudaGetLastError();
}

void launch(std::span<const Product> products, const plan::Route& route, const std::byte* expanded,
            const std::optional<QuantizingInput>& quantizing, const plan::Hardware& hardware, cudaStream_t stream) {
  plan::for_each_share(products, [&](std::span<const Product> launched) {
    const Block block = block_of(launched, route.kernel, hardware);
    Params params;
    params.block_ends.fill(~0U);
    if (quantizing) {
      params.quantizing = *quantizing;
      params.quantizes = rounds_stages(launched, quantizing->input) ? Quantizes::stages : Quantizes::first;
    }
    const bool shares = params.quantizes == Quantizes::first;
    const std::int64_t quantized_bytes = shares ? describe_sharing(launched, params) : 0;
    if (shares) params.cluster = quantizing_cluster(launched, block, hardware);
    std::uint32_t blocks = 0;
    for (std::size_t g = 0; g < launched.size(); ++g) {
      const Product& product = launched[g];
      GroupParams& group = params.groups[g] = describe(product, route, expanded, product.a);
      if (shares) {
        group.tokens = reinterpret_cast<const std::uint8_t*>(expanded);
        group.token_stride = std::int64_t{2} * product.a.cols;
      }
      expanded += quantized_bytes + plan::expanded_bytes(product.a, route);
      group.order = plan::TileOrder::of(ceil_div(product.a.rows, block.tokens),
                                        round_up(ceil_div(product.b.rows, block.rows()), params.cluster));
      group.first_block = blocks;
      params.block_ends[g] = blocks += group.order.a_parts * group.order.b_parts;
    }
    run(params, route, block, blocks, stream);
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
  group.order = plan::TileOrder::of(1, ceil_div(product.b.rows, block.rows()));
  params.experts = experts;
  params.sizes_are_early = plan.routed.sizes_are_early || plan.route.expands;
  params.expanded_rows_apart = plan.expanded_rows_apart();
  params.token_step = plan.route.expands ? params.expanded_rows_apart * group.token_stride : experts.a.codes;
  run(params, plan.route, block, most_strips(plan.routed, block.tokens) * group.order.b_parts, stream);
}

}  // namespace blockscale::cuda::sm80
