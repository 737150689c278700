// Products of a few tokens on Hopper: which kernel takes them, and whether it converts the tokens, which saves a
// launch.
#pragma once

#include "format/input.hpp"
#include "plan/route.hpp"

namespace blockscale::plan {

/// For products of up to kNarrowTokens.
bool prefers_wide(std::span<const Product> products);

/// The route of one of those, with its tokens converted by its own kernel if that is quicker than expanding them.
Route with_converted_tokens(const Route& route, const Product& product);

/// The route on which a kernel quantizes each a to MXFP8, if one can. The products have one size. It is the kernel that
/// would take the quantized a, so the bits are the same.
std::optional<Route> quantizing_route(std::span<const Product> products, const Input& input,
                                      const GemmOptions& options);

}  // namespace blockscale::plan
