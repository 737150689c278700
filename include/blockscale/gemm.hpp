// Products of block-scaled matrices.
#pragma once

#include <optional>
#include <string>

#include "blockscale/quantize.hpp"

namespace blockscale {

/// One value for each row, or each column, of an output. Strides count elements, and 0 shares one among all.
struct VectorView {
  const void* data = nullptr;  ///< Null if there is none.
  DType dtype = DType::float32;
  std::int64_t stride = 1;
  std::int64_t batch_stride = 0;
};

/// How a product quantizes `dense_a` before it multiplies, with the bits that `quantize` gives.
struct Quantization {
  Format format = Format::mxfp8;
  Rule rule = Rule::automatic;
  /// By default rows stay independent: `row` for NVFP4 and fp8, and none for the others.
  std::optional<GlobalScaleMode> global_scale = std::nullopt;
  Factor given = {};
  std::int32_t block_rows = 0;  ///< For fp8_block: 1 or 128. Zero means 1.
};

/// A result that is rounded to BF16 and then quantized, with the bits that `quantize` gives.
struct QuantizedResult {
  /// MXFP8, MXFP4 or NVFP4, of the result's shape, or [M, batches * N] for its batches side by side.
  /// The padding of interleaved scales is left as it is.
  QuantizedOutput out = {};
  Rule rule = Rule::automatic;
  GlobalScaleMode global_scale = GlobalScaleMode::given;  ///< Or `inverse`. Only NVFP4 has one.
  Factor given = {};
};

/// One product, out = alpha * a * transpose(b), with a [M, K], b [N, K] and out [M, N], for each batch.
/// The sum is held in FP32 and multiplied by (alpha * b's global scale) * a's global scale. The bias is added, and the
/// result rounded to out's type. A row scale multiplies that, and the product is rounded again.
struct Group {
  QuantizedView a = {};
  QuantizedView b = {};  ///< With as many batches as `a`, or with one that serves them all.
  DenseOutput out = {};
  Factor alpha = {};  ///< One value a batch at most.
  /// In place of `a`: values that are used as they are. FP16 or BF16, and on the CPU also FP32.
  std::optional<DenseView> dense_a = std::nullopt;
  VectorView bias = {};       ///< N values.
  VectorView row_scale = {};  ///< M values.
  /// How `dense_a` is read. Rotated values are quantized from FP32, or else rounded to their own type.
  InputOptions input = {};
  std::optional<Quantization> quantize_a = std::nullopt;
  std::optional<QuantizedResult> quantized_out = std::nullopt;  ///< In place of `out`.
};

/// A GPU tile: rows of b by rows of a. Zero leaves a size to the planner.
struct TileHint {
  int weight_rows = 0;  ///< 128 or 256. No back end sizes its tiles by it.
  int tokens = 0;       ///< An upper bound.

  bool operator==(const TileHint&) const = default;
};

struct GemmOptions {
  Backend backend = Backend::automatic;
  TileHint tile = {};  ///< For tuning: a back end may ignore it.
  /// For tuning: the M to plan for, or 0 for the real one. The real M may be anything.
  std::int64_t expected_m = 0;
  bool batch_invariant = false;  ///< Makes the bits of a row independent of M, of the other rows and of the hints.

  bool operator==(const GemmOptions&) const = default;
};

/// Computes one product. On a GPU it queues the work on the context's stream and returns without waiting.
BLOCKSCALE_EXPORT void gemm(const Group& product, const Context& context = {}, const GemmOptions& options = {});

/// The bytes of `Context::workspace` that the same call needs.
BLOCKSCALE_EXPORT std::size_t gemm_workspace(const Group& product, const Context& context = {},
                                             const GemmOptions& options = {});

/// The back end, kernel and tiles that the same call would use, as text for a person.
BLOCKSCALE_EXPORT std::string explain_gemm(const Group& product, const Context& context = {},
                                           const GemmOptions& options = {});

/// Computes every group. No output may overlap an operand or another output.
/// On a GPU it queues the work on the context's stream and returns without waiting.
BLOCKSCALE_EXPORT void grouped_gemm(std::span<const Group> groups, const Context& context = {},
                                    const GemmOptions& options = {});

/// The bytes of `Context::workspace` that the same call needs.
BLOCKSCALE_EXPORT std::size_t grouped_gemm_workspace(std::span<const Group> groups, const Context& context = {},
                                                     const GemmOptions& options = {});

/// The back end, tiles and schedule that the same call would use, as text for a person.
BLOCKSCALE_EXPORT std::string explain_grouped_gemm(std::span<const Group> groups, const Context& context = {},
                                                   const GemmOptions& options = {});

}  // namespace blockscale
