// The C interface of mixtures of experts.
#include "api/c_api.hpp"

using namespace blockscale;
using namespace blockscale::c_api;

namespace {

static_assert(BS_GPT_OSS == static_cast<int>(Activation::gpt_oss));

MoeLayer layer_of(const bs_moe_layer& from) {
  return {dense<const void>(from.x),
          convert(from.gate_up),
          convert(from.down),
          convert(from.topk_ids),
          dense<const void>(from.topk_weights),
          dense<void>(from.out),
          static_cast<Activation>(from.activation),
          from.limit == 0 ? std::nullopt : std::optional(from.limit),
          vector_of(from.gate_up_bias),
          vector_of(from.down_bias)};
}

}  // namespace

bs_status bs_moe_gemm(const bs_group* product, bs_routing routing, const bs_context* context,
                      const bs_gemm_options* options) {
  return guarded([&] {
    moe_gemm(group_of(required(product, "product")), {routing.offsets, routing.counts}, convert(context),
             options_of(options));
  });
}

bs_status bs_moe_gemm_workspace(const bs_group* product, bs_routing routing, const bs_context* context,
                                const bs_gemm_options* options, size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") =
        moe_gemm_workspace(group_of(required(product, "product")), {routing.offsets, routing.counts}, convert(context),
                           options_of(options));
  });
}

bs_status bs_moe(const bs_moe_layer* layer, const bs_context* context, const bs_gemm_options* options) {
  return guarded([&] { moe(layer_of(required(layer, "layer")), convert(context), options_of(options)); });
}

bs_status bs_moe_workspace(const bs_moe_layer* layer, const bs_context* context, const bs_gemm_options* options,
                           size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") = moe_workspace(layer_of(required(layer, "layer")), convert(context), options_of(options));
  });
}
