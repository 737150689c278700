// Products and layers for mixtures of experts. Which rows each expert has is known only to the device.
#pragma once

#include "blockscale/gemm.hpp"

namespace blockscale {

/// Exactly one is set: an int32 on the device for each expert, read when the product runs.
/// Whatever they hold, nothing outside the given buffers is touched: each is clamped to the rows that exist.
struct Routing {
  /// `a` is [T, K], and expert e has the rows from offsets[e - 1], or 0, up to offsets[e]. They should not decrease.
  const std::int32_t* offsets = nullptr;
  /// `a` is [experts, most rows, K], and expert e has the first counts[e] rows of batch e.
  const std::int32_t* counts = nullptr;
};

/// Multiplies each expert's rows by its batch of `b`, as `gemm` does. Batches of `alpha` and `bias` go with the
/// experts. Rows of the output that no expert has are left as they are. `expected_m` is the rows of one expert.
BLOCKSCALE_EXPORT void moe_gemm(const Group& product, const Routing& routing, const Context& context = {},
                                const GemmOptions& options = {});

/// The bytes of `Context::workspace` that the same call needs.
BLOCKSCALE_EXPORT std::size_t moe_gemm_workspace(const Group& product, const Routing& routing,
                                                 const Context& context = {}, const GemmOptions& options = {});

/// What joins a gate value g and an up value u. First g is cut to at most the limit, and u to within ±limit.
enum class Activation : std::int32_t {
  swiglu,   ///< g * sigmoid(g) * u. All gate rows come first, and then all up rows. By default there is no limit.
  gpt_oss,  ///< g * sigmoid(1.702 * g) * (u + 1). Even rows are gates, and odd ones up. By default the limit is 7.
};

/// A layer of E experts, for T tokens that each have `top_k` slots. A slot names an expert and a weight.
/// Each product's result, and the activation's, is rounded to x's type. A token's results are multiplied by their
/// weights and summed in FP32, in the order of its slots. A slot whose id is outside [0, E) adds nothing.
struct MoeLayer {
  DenseView x = {};             ///< [T, H], in FP16 or BF16, and on the CPU also FP32.
  QuantizedView gate_up = {};   ///< [E, 2 * I, H].
  QuantizedView down = {};      ///< [E, H, I].
  IndexView topk_ids = {};      ///< [T, top_k]. A token's ids are adjacent, so with no gaps the stride is top_k.
  DenseView topk_weights = {};  ///< [T, top_k], in any type.
  DenseOutput out = {};         ///< [T, H], in any type.
  Activation activation = Activation::swiglu;
  std::optional<float> limit = std::nullopt;  ///< Positive, or infinite for none.
  VectorView gate_up_bias = {};               ///< 2 * I values in the order of the rows, and a batch for each expert.
  VectorView down_bias = {};                  ///< H values. They are added before a slot's weight multiplies.
};

/// Computes the layer. On a GPU it queues the work on the context's stream and returns without waiting.
BLOCKSCALE_EXPORT void moe(const MoeLayer& layer, const Context& context, const GemmOptions& options = {});

/// The bytes of `Context::workspace` that the same call needs. The CPU needs one too.
BLOCKSCALE_EXPORT std::size_t moe_workspace(const MoeLayer& layer, const Context& context = {},
                                            const GemmOptions& options = {});

BLOCKSCALE_EXPORT std::string_view name(Activation activation);

}  // namespace blockscale
