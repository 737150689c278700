// A lossless copy of a weight, in the order that a device's products read fastest. It is not for storing.
#pragma once

#include "blockscale/types.hpp"

namespace blockscale {

/// What the address of a GPU's prepared buffer must be a multiple of. On the CPU, 4 is enough.
inline constexpr int kPreparedAlignment = 128;

/// The size of the buffer that `prepare` needs on the context's device.
BLOCKSCALE_EXPORT std::size_t prepared_bytes(const QuantizedView& q, const Context& context = {});

/// Copies all of `q`, its global scale included, into `buffer`, which must not overlap it. Returns a view of the copy,
/// for `dequantize` and for the `b` of a product. Preparing another weight into the same buffer gives the same view if
/// it has the same format, shape and block, and a global scale that varies along the same axes.
BLOCKSCALE_EXPORT QuantizedView prepare(const QuantizedView& q, std::span<std::byte> buffer,
                                        const Context& context = {});

}  // namespace blockscale
