// Conversions between dense and block-scaled matrices. The CPU and every GPU give the same bits.
#pragma once

#include <optional>

#include "blockscale/types.hpp"

namespace blockscale {

/// Whose rounding to reproduce. What any rule writes is decoded in the same way.
enum class Rule : std::int32_t {
  automatic,  ///< b12x for NVFP4; ceil for MX, or global if it has a global scale; DeepGEMM's for FP8.
  b12x,       ///< For NVFP4, like the next two.
  torchao,
  modelopt,
  ceil,    ///< For MX, like the next four: the least scale under which nothing saturates.
  floor,   ///< The OCP standard's, under which a block's largest elements may saturate.
  rows,    ///< ceil, with a scale of 1 for a block of zeros.
  moe,     ///< ceil, with scale byte 0 kept for blocks that come out as zeros.
  global,  ///< moe, with a global scale and no negative zeros.
  pow2,    ///< For FP8: raises each scale to a power of two.
};

/// Where the global scale comes from. NVFP4 and fp8 always have one, and fp8_block never does. An MX format has one if
/// its output has a place for one.
enum class GlobalScaleMode : std::int32_t {
  tensor,   ///< The largest finite magnitude of each batch.
  row,      ///< The largest finite magnitude of each row.
  given,    ///< `QuantizeOptions::given`, which multiplies decoded values.
  inverse,  ///< `QuantizeOptions::given`, which multiplies the input. Its FP32 reciprocal is stored.
};

/// Undoes a rotary embedding. Each head ends in as many values as the cache has columns. Neighbours x0, x1 among them
/// become x0 * cos + x1 * sin and x1 * cos - x0 * sin in FP32, or NaN if the row's position is outside the cache.
struct InverseRope {
  IndexView positions = {};   ///< One for each row. They serve all batches.
  DenseView cache = {};       ///< A row for each position: cosines, then as many sines. A multiple of 16 in all.
  std::int64_t head_dim = 0;  ///< A multiple of 16 that divides K.
};

/// How unquantized values are read.
struct InputOptions {
  /// If not 0, a multiple of 16 that divides K: each row lies in pieces of this many elements, `span_stride` apart.
  std::int64_t span = 0;
  std::int64_t span_stride = 0;
  std::optional<InverseRope> rope = std::nullopt;
};

struct QuantizeOptions {
  Rule rule = Rule::automatic;
  GlobalScaleMode global_scale = GlobalScaleMode::tensor;
  Factor given = {};
  /// The valid rows of each batch, on the device, or null for all. Other rows are never read, and come out as zeros.
  const std::int32_t* counts = nullptr;
  InputOptions input = {};
};

/// Writes the codes, the scales (padding as zeros) and the global scale of `x`.
/// `out.global_scale` needs a non-zero stride along rows, or batches, wherever the scale varies along them.
/// It is null for fp8_block, and for MX without a global scale.
BLOCKSCALE_EXPORT void quantize(const DenseView& x, const QuantizedOutput& out, const Context& context = {},
                                const QuantizeOptions& options = {});

/// The bytes of `Context::workspace`, aligned to 4, that quantizing matrices of `shape` needs in any format.
/// A call that derives no global scale for a whole tensor needs none.
BLOCKSCALE_EXPORT std::size_t quantize_workspace(const Shape& shape, const QuantizeOptions& options = {});

/// Writes the exact code * block scale * global scale, rounded to FP32 and then to out's type.
BLOCKSCALE_EXPORT void dequantize(const QuantizedView& q, const DenseOutput& out, const Context& context = {});

BLOCKSCALE_EXPORT std::string_view name(Rule rule);
BLOCKSCALE_EXPORT std::string_view name(GlobalScaleMode mode);

}  // namespace blockscale
