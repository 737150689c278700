#include "plan/passes.hpp"

#include <algorithm>

#include "plan/refuse.hpp"
#include "plan/sm90_plan.hpp"

namespace blockscale::plan {
namespace {

void skip(Values& values, std::int64_t rows) {
  if (values.data == nullptr) return;
  values.data = static_cast<const std::byte*>(values.data) + rows * values.stride * element_bytes(values.dtype);
}

/// Removes the first rows of a product, a multiple of 128 if they have scales, and returns them as a product.
Product split_off(Product& product, std::int32_t rows) {
  Product head = product;
  head.a.rows = rows;
  Matrix& a = product.a;
  a.codes = a.code_at(rows, 0);
  if (a.scales != nullptr) a.scales = a.scale_at(rows, 0);
  a.rows -= rows;
  Epilogue& epilogue = product.epilogue;
  epilogue.out = static_cast<std::byte*>(epilogue.out) + rows * epilogue.stride * element_bytes(epilogue.dtype);
  skip(epilogue.a_scale, rows);
  skip(epilogue.row_scale, rows);
  return head;
}

}  // namespace

Passes plan_passes(std::vector<Product> products, const GemmOptions& options) {
  const bool narrow = std::ranges::all_of(products, [&](const Product& p) { return is_narrow(p, options); });
  const auto route = [&](const Product& product) { return route_of(product, narrow); };
  if (!std::ranges::is_sorted(products, {}, route)) std::ranges::sort(products, {}, route);

  std::int64_t limit = kPaddingAllowance - kWorkspaceAlignment;
  for (const Product& product : products) limit += std::int64_t{2} * product.a.rows * product.a.cols;

  Passes result;
  std::int64_t used = 0;
  for (std::size_t i = 0; i < products.size(); ++i) {
    // Only the wide kernel has rows enough to be split, and its route does not depend on their number.
    const Route way = route(products[i]);
    if (expanded_bytes(products[i].a, way) > limit) {
      Matrix band = products[i].a;
      band.rows = is_dense(band.kind) ? kOctet : Interleaved::kRows;
      const auto rows = static_cast<std::int32_t>(limit / expanded_bytes(band, way) * band.rows);
      if (rows > 0) {
        const Product head = split_off(products[i], rows);
        products.insert(products.begin() + static_cast<std::ptrdiff_t>(i), head);
      }
    }
    const std::int64_t bytes = expanded_bytes(products[i].a, way);
    if (i == 0 || way != result.passes.back().route || used + bytes > limit) {
      result.passes.push_back({way, i, i});
      used = 0;
    }
    ++result.passes.back().end;
    used += bytes;
    if (used > 0) result.workspace_bytes = std::max<std::size_t>(result.workspace_bytes, used + kWorkspaceAlignment);
  }
  result.products = std::move(products);
  return result;
}

std::string describe(const Passes& passes, const Hardware& hardware, const GemmOptions& options) {
  std::string text;
  for (const Passes::Pass& pass : passes.passes) {
    const Route& route = pass.route;
    text += route.kernel == Kernel::generic
                ? "sm90: the generic kernel, in FP64\n"
                : concat("sm90: the ", route.kernel == Kernel::wide ? "wide" : "narrow", " kernel, on ",
                         describe(route.scheme), route.expands ? "; a is expanded first" : "",
                         route.splits ? "; FP16 is multiplied in two parts" : "", '\n');
    if (route.kernel == Kernel::wide) {
      sm90::for_each_launch(passes.products_of(pass), route, hardware, options, [&](auto launched, const auto& plan) {
        text += sm90::describe(plan, route.scheme, launched);
      });
      continue;
    }
    for (const Product& product : passes.products_of(pass)) {
      text += concat("  M=", product.a.rows, " N=", product.b.rows, " K=", product.a.cols, '\n');
    }
  }
  return text;
}

}  // namespace blockscale::plan
