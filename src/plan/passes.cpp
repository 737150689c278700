#include "plan/passes.hpp"

#include <algorithm>

#include "plan/blackwell_plan.hpp"
#include "plan/conversion.hpp"
#include "plan/refuse.hpp"
#include "plan/sm80_plan.hpp"
#include "plan/sm90_plan.hpp"

namespace blockscale::plan {
namespace {

/// Removes the first rows of a product, a multiple of 128 if they have scales, and returns them as a product.
Product split_off(Product& product, std::int32_t rows) {
  Product head = product;
  head.a.rows = rows;
  Matrix& a = product.a;
  a.codes = a.code_at(rows, 0);
  if (a.scales != nullptr) a.scales = a.scale_at(rows, 0);
  a.rows -= rows;
  product.epilogue.skip_rows(rows);
  return head;
}

/// A native pass's launches use the workspace one after another.
std::size_t bytes_of_parts(std::span<const Product> products, Native native, const Hardware& hardware,
                           const GemmOptions& options) {
  std::size_t most = 0;
  for_each_share(products, [&](std::span<const Product> launched) {
    const int parts = blackwell::parts_of(launched, native, hardware, options);
    std::size_t bytes = 0;
    for (const Product& product : launched) bytes += blackwell::part_bytes(product, parts);
    if (bytes > 0) most = std::max(most, bytes + kWorkspaceAlignment);
  });
  return most;
}

/// The route that all products can take with no expansion, if there is one and it is the quicker.
std::optional<Route> ordered_route_of_all(std::span<const Product> products, Kernels kernels,
                                          const Hardware& hardware) {
  if (products.empty() || kernels.invariant) return std::nullopt;
  const Route first = route_of(products[0], kernels);
  const std::optional<Route> ordered = ordered_route(first, products[0].a);
  const auto is_alike = [&](const Product& product) {
    return ordered_route(route_of(product, kernels), product.a) == ordered;
  };
  if (!ordered || !std::ranges::all_of(products.subspan(1), is_alike)) return std::nullopt;
  return sm90::suits_ordered(products, first.scheme, ordered->scheme, hardware) ? ordered : std::nullopt;
}

}  // namespace

Passes plan_passes(std::vector<Product> products, Backend backend, const Hardware& hardware,
                   const GemmOptions& options) {
  const bool few = allows_narrow(options) && std::ranges::all_of(products, [](const Product& product) {
                     return product.a.rows <= kNarrowTokens;
                   });
  const bool narrow = backend == Backend::sm90
                          ? few && !prefers_wide(products)
                          : few || (allows_narrow(options) && sm80::suits_narrow(products, hardware));
  const Kernels kernels{narrow, main_kernel(backend), options.batch_invariant};
  const std::optional<Route> ordered = ordered_route_of_all(products, kernels, hardware);
  const auto route = [&](const Product& product) {
    if (ordered) return *ordered;
    const std::optional<Route> native = native_route(product, Experts::none(), backend, options);
    if (native) return *native;
    const Route plain = route_of(product, kernels);
    return backend == Backend::sm90 && few ? with_converted_tokens(plain, product) : plain;
  };
  if (!std::ranges::is_sorted(products, {}, route)) std::ranges::sort(products, {}, route);

  std::int64_t limit = kPaddingAllowance - kWorkspaceAlignment;
  for (const Product& product : products) limit += std::int64_t{2} * product.a.rows * product.a.cols;

  Passes result;
  std::int64_t used = 0;
  std::int64_t spared = 0;
  for (std::size_t i = 0; i < products.size(); ++i) {
    const Route way = route(products[i]);
    if (expanded_bytes(products[i].a, way) > limit) {
      Matrix band = products[i].a;
      band.rows = is_dense(band.kind) && !products[i].epilogue.requantizer.interleaved ? kOctet : Interleaved::kRows;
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
    if (spares_expansion(way)) spared += expanded_bytes(products[i].a, expanding(way));
    ++result.passes.back().end;
    used += bytes;
    if (used > 0) result.workspace_bytes = std::max<std::size_t>(result.workspace_bytes, used + kWorkspaceAlignment);
  }
  if (spared > 0) result.spared_bytes = std::min(spared, limit) + kWorkspaceAlignment;
  result.products = std::move(products);
  for (const Passes::Pass& pass : result.passes) {
    if (pass.route.kernel != Kernel::native) continue;
    result.workspace_bytes = std::max(result.workspace_bytes,
                                      bytes_of_parts(result.products_of(pass), pass.route.native, hardware, options));
  }
  return result;
}

std::optional<Passes> plan_quantizing_pass(std::vector<Product> products, const Input& input, Format format, Rule rule,
                                           const GemmOptions& options) {
  if (format != Format::mxfp8 || rule == Rule::global || products.empty() || input.span_stride % 8 != 0)
    return std::nullopt;
  const std::optional<Route> route = quantizing_route(products, input, options);
  if (!route || products.size() > kMaxGroups) return std::nullopt;
  const Passes::Pass pass{*route, 0, products.size()};
  return Passes{std::move(products), {pass}, 0, 0, QuantizingInput{input, rule}};
}

std::string describe(const Passes& passes, Backend backend, const Hardware& hardware, const GemmOptions& options) {
  constexpr std::array kNames{"wide", "narrow", "tiled", "generic", "native"};
  constexpr std::array kConversions{"", "; a is widened in registers", "; a is converted into shared memory",
                                    "; a is rounded stage by stage", "; a is converted into the ring"};
  std::string text;
  for (const Passes::Pass& pass : passes.passes) {
    const Route& route = pass.route;
    text += concat(name(backend), ": the ", kNames[static_cast<int>(route.kernel)], " kernel, ");
    if (route.kernel == Kernel::native) {
      text += concat("on ", describe(route.native.mma), '\n');
      for_each_share(passes.products_of(pass), [&](std::span<const Product> launched) {
        text += blackwell::describe(blackwell::make_plan(launched, route.native, hardware, options), launched);
      });
      continue;
    }
    text += route.kernel == Kernel::generic
                ? "in FP64\n"
                : concat("on ", describe(route.scheme), route.expands ? "; a is expanded first" : "",
                         kConversions[static_cast<int>(route.conversion)],
                         route.splits ? "; FP16 is multiplied in two parts" : "", '\n');
    if (route.kernel == Kernel::wide) {
      sm90::for_each_plan(passes.products_of(pass), route, hardware, options, [&](auto launched, const auto& plan) {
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
