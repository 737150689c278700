#include "plan/conversion.hpp"

#include <algorithm>
#include <limits>
#include <vector>

#include "plan/sm80_plan.hpp"

namespace blockscale::plan {
namespace {

/// Tokens are copied in pieces of 16 bytes.
bool can_convert(const Matrix& a) {
  return can_stream(a) && rows_aligned(a.codes, a.code_stride, 16) && a.cols / 16 * a.bits % 8 == 0;
}

Route converting(Route route, Conversion conversion) {
  route.expands = false;
  route.conversion = conversion;
  return route;
}

/// The number of weights in a call from which the wide kernel is the quicker for a product.
double least_for_wide(const Product& product, bool two_octets) {
  constexpr double kNever = std::numeric_limits<double>::infinity();
  constexpr double kFew = 8e6;    // its start takes a microsecond longer
  constexpr double kMany = 96e6;  // it reads them a little faster
  const auto& [a, b, epilogue] = product;
  const Scheme scheme = route_of(product, {false, Kernel::wide}).scheme;
  if (scheme == Scheme::fp8_row_blocks || decodes_fp8_blocks(scheme)) return kNever;
  if (is_fp8_pair(scheme)) return two_octets ? kFew : kMany;
  if (suits_widening(product)) {
    const bool fills_once = b.rows >= 2048 && b.rows < 8192;  // the narrow kernel's blocks, where tiles would be cut
    return !two_octets ? kNever : fills_once ? kMany : kFew;
  }
  if (folds_scales(scheme)) return two_octets ? kFew : kNever;
  if (is_dense(a.kind))
    return a.kind == Kind::bfloat16 && scheme == Scheme::e4m3_bf16 && can_convert(a) ? kFew : kNever;
  return two_octets || !can_convert_narrowly(scheme) ? 0 : kNever;
}

}  // namespace

bool prefers_wide(std::span<const Product> products) {
  double weights = 0;
  bool two_octets = false;
  for (const auto& [a, b, epilogue] : products) {
    weights += 1.0 * b.rows * b.cols;
    two_octets |= a.rows > kOctet;
  }
  return std::ranges::all_of(products,
                             [&](const Product& product) { return weights >= least_for_wide(product, two_octets); });
}

Route with_converted_tokens(const Route& route, const Product& product) {
  const Matrix& a = product.a;
  if (!route.expands || a.kind == Kind::float16 || !can_convert(a)) return route;
  if (route.kernel == Kernel::wide)
    return can_convert_in_ring(route.scheme) ? converting(route, Conversion::in_ring) : route;
  const bool holds =
      can_convert_narrowly(route.scheme) && a.rows <= kOctet && sm80::lines_of(a.rows, a.cols) <= sm80::kFewLines;
  return holds ? converting(route, Conversion::held) : route;
}

std::optional<Route> quantizing_route(std::span<const Product> products, const Input& input,
                                      const GemmOptions& options) {
  const auto& [a, b, epilogue] = products[0];
  const auto suits = [](const Product& product) { return can_convert(product.a); };
  if (a.rows > kNarrowTokens || a.bits != 16 || !allows_narrow(options) || !std::ranges::all_of(products, suits))
    return std::nullopt;
  std::vector<Product> quantized(products.begin(), products.end());
  for (Product& product : quantized) product.a.kind = Kind::mxfp8;
  const auto streams = [](const Product& product) { return can_stream(product.b); };
  if (std::ranges::any_of(products, streams) != std::ranges::all_of(products, streams)) return std::nullopt;
  const Route route = route_of(quantized[0], {!prefers_wide(quantized) && streams(products[0]), Kernel::wide});
  if (route.kernel == Kernel::generic) return std::nullopt;
  if (route.kernel == Kernel::wide) return converting(route, Conversion::in_ring);
  // Rounding in the loop costs in proportion to the weights. For this many it takes about as long as holding.
  constexpr std::int64_t kMostWeights = 80'000'000;
  const bool is_cheap = std::int64_t{b.rows} * b.cols <= kMostWeights / std::ssize(products);
  return converting(route,
                    is_cheap && a.kind == Kind::bfloat16 && input.is_plain() ? Conversion::rounded : Conversion::held);
}

}  // namespace blockscale::plan
