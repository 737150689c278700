// A GPU call's products, sorted into passes that run, and use the workspace, one after another.
#pragma once

#include <vector>

#include "format/input.hpp"
#include "plan/backend.hpp"
#include "plan/expansion.hpp"

namespace blockscale::plan {

/// How much a workspace may exceed the activations' own size in 16 bits.
inline constexpr std::int64_t kPaddingAllowance = 32'000'000;

/// There is one pass for each route, unless the expansion is much larger than the activations. It is for thousands of
/// groups of one row, for a million rows with K = 16, and for split tokens.
struct Passes {
  struct Pass {
    Route route;
    std::size_t begin;
    std::size_t end;
  };

  std::vector<Product> products;
  std::vector<Pass> passes;
  std::size_t workspace_bytes = 0;
  std::size_t spared_bytes = 0;               ///< Of expansions that the same operands could need with fewer rows.
  std::optional<QuantizingInput> quantizing;  ///< If the product's kernel quantizes every product's a as it reads it.

  [[nodiscard]] std::span<const Product> products_of(const Pass& pass) const {
    return std::span(products).subspan(pass.begin, pass.end - pass.begin);
  }
};

/// No product has an empty output.
Passes plan_passes(std::vector<Product> products, Backend backend, const Hardware& hardware,
                   const GemmOptions& options);

/// The same, on sm90, for one pass that also quantizes a, which is unquantized in each product. Nothing, if that is
/// not possible.
std::optional<Passes> plan_quantizing_pass(std::vector<Product> products, const Input& input, Format format, Rule rule,
                                           const GemmOptions& options);

/// The kernels and tiles, as text for a person.
std::string describe(const Passes& passes, Backend backend, const Hardware& hardware, const GemmOptions& options);

}  // namespace blockscale::plan
