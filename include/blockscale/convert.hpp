// Conversions from one quantized form to another. The CPU and every GPU give the same bits.
#pragma once

#include "blockscale/types.hpp"

namespace blockscale {

/// Copies `q` into the scale layout and the packing of `out`, with padding as zeros. The two must not overlap.
/// `out` has q's format, or is mxfp8 if `q` is fp8_block. That loses nothing in a batch whose scales are all powers of
/// two; any other batch is quantized again by Rule::rows, with one scale for each of q's blocks.
/// `out.global_scale` gets q's, and may be null if `q` has none.
BLOCKSCALE_EXPORT void convert(const QuantizedView& q, const QuantizedOutput& out, const Context& context = {});

/// The bytes of `Context::workspace`, aligned to 4, that converting `q` to `format` needs.
BLOCKSCALE_EXPORT std::size_t convert_workspace(const QuantizedView& q, Format format);

}  // namespace blockscale
