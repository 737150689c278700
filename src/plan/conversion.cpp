#include "plan/conversion.hpp"

#include <algorithm>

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

}  // namespace

Route with_held_tokens(Route route, const Product& product) {
  const Matrix& a = product.a;
  if (route.kernel != Kernel::narrow || !route.expands || is_dense(a.kind) || !can_convert(a)) return route;
  // Memory is idle while a block converts, which costs long rows of wider weights more than a launch does.
  constexpr int kLongRow = 8192;
  if (product.b.bits != 4 && a.cols > kLongRow) return route;
  return sm80::lines_of(a.rows, a.cols) <= sm80::kFewLines ? converting(route, Conversion::held) : route;
}

std::optional<Route> quantizing_route(std::span<const Product> products, const Input& input,
                                      const GemmOptions& options) {
  const auto route_if_quantized = [](Product product) {
    product.a.kind = Kind::mxfp8;
    return route_of(product, {true, Kernel::wide});
  };
  const auto suits = [&](const Product& product) {
    return product.a.bits == 16 && can_convert(product.a) && route_if_quantized(product).kernel == Kernel::narrow;
  };
  const auto& [a, b, epilogue] = products[0];
  if (a.rows > kNarrowTokens || !allows_narrow(options) || !std::ranges::all_of(products, suits)) return std::nullopt;
  // Rounding in the loop costs in proportion to the weights and the octets of tokens, unless reading the weights takes
  // longer still, as with 8 bits. For this many it takes about as long as holding.
  constexpr std::int64_t kMostWeights = 80'000'000;
  const std::int64_t passes = std::ssize(products) * ceil_div(a.rows, kOctet);
  const bool is_cheap = b.bits == 8 || std::int64_t{b.rows} * b.cols <= kMostWeights / passes;
  const bool rounds = is_cheap && a.kind == Kind::bfloat16 && input.is_plain();
  return converting(route_if_quantized(products[0]), rounds ? Conversion::rounded : Conversion::held);
}

}  // namespace blockscale::plan
