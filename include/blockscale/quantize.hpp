// Conversions between dense and block-scaled matrices. The CPU and every GPU give the same bits.
#pragma once

#include "blockscale/types.hpp"

namespace blockscale {

/// Whose rounding to reproduce. What any rule writes is decoded in the same way.
enum class Rule : std::int32_t {
  automatic,  ///< The format's default: b12x for NVFP4.
  b12x,
  torchao,
  modelopt,
};

/// Where the global scale comes from.
enum class GlobalScaleMode : std::int32_t {
  tensor,   ///< The largest finite magnitude of each batch.
  row,      ///< The largest finite magnitude of each row.
  given,    ///< `QuantizeOptions::given`, which multiplies decoded values.
  inverse,  ///< `QuantizeOptions::given`, which multiplies the input. Its FP32 reciprocal is stored.
};

struct QuantizeOptions {
  Rule rule = Rule::automatic;
  GlobalScaleMode global_scale = GlobalScaleMode::tensor;
  Factor given = {};
  /// The valid rows of each batch, on the device, or null for all. Other rows are never read, and come out as zeros.
  const std::int32_t* counts = nullptr;
};

/// Writes the codes, the scales (padding as zeros) and the global scale of `x`.
/// `out.global_scale` needs a non-zero stride along rows, or batches, wherever the scale varies along them.
BLOCKSCALE_EXPORT void quantize(const DenseView& x, const QuantizedOutput& out, const Context& context = {},
                                const QuantizeOptions& options = {});

/// The bytes of `Context::workspace`, aligned to 4, that quantizing matrices of `shape` needs.
BLOCKSCALE_EXPORT std::size_t quantize_workspace(const Shape& shape, const QuantizeOptions& options = {});

/// Writes (code * block scale) * global scale, rounded to FP32 and then to out's type.
BLOCKSCALE_EXPORT void dequantize(const QuantizedView& q, const DenseOutput& out, const Context& context = {});

BLOCKSCALE_EXPORT std::string_view name(Rule rule);
BLOCKSCALE_EXPORT std::string_view name(GlobalScaleMode mode);

}  // namespace blockscale
