#include "plan/route.hpp"

#include <array>

#include "plan/blackwell_plan.hpp"
#include "plan/tma.hpp"

namespace blockscale::plan {
namespace {

Scheme scheme_of(const Matrix& a, const Matrix& b) {
  if (is_fp8(a.kind) && is_fp8(b.kind)) {
    if (b.kind == Kind::fp8_block && !b.shared_scales) return Scheme::fp8_row_blocks;
    return a.kind == Kind::fp8 && b.kind == Kind::fp8 ? Scheme::fp8_plain : Scheme::fp8_blocks;
  }
  // FP16 is the cheaper to decode to.
  const bool fp16 = a.kind != Kind::bfloat16 && !is_mx(a.kind);
  if (b.kind == Kind::nvfp4) return fp16 ? Scheme::nvfp4_f16 : Scheme::nvfp4_bf16;
  if (b.kind == Kind::fp8_block) return fp16 ? Scheme::e4m3_blocks_f16 : Scheme::e4m3_blocks_bf16;
  if (b.kind == Kind::fp8) return fp16 ? Scheme::e4m3_f16 : Scheme::e4m3_bf16;
  if (b.kind == Kind::mxfp4) return Scheme::mxfp4_bf16;
  if (b.kind == Kind::mxfp8) return Scheme::e4m3_bf16;
  return b.bits == 8 ? Scheme::mxfp6_bytes_bf16 : Scheme::mxfp6_bf16;
}

}  // namespace

bool can_stream(const Matrix& x) {
  if (!rows_aligned(x.codes, x.tiled ? 0 : x.code_stride, x.bits == 6 ? 8 : 16)) return false;
  if (x.kind != Kind::nvfp4) return true;
  return (x.tiled || x.cols % 32 == 0) && rows_aligned(x.scales, x.interleaved ? 0 : x.scale_stride, 2);
}

bool suits_widening(const Product& product) {
  const auto& [a, b, epilogue] = product;
  return a.kind == Kind::fp8 && can_widen(scheme_of(a, b)) && can_stream(a) && can_stream(b);
}

bool allows_narrow(const GemmOptions& options) {
  return options.expected_m <= kNarrowTokens && !options.batch_invariant && options.tile == TileHint{};
}

Route route_of(const Product& product, Kernels kernels) {
  const Matrix& a = product.a;
  const Matrix& b = product.b;
  constexpr Route kGeneric{Kernel::generic, {}, false, false};
  const Scheme scheme = scheme_of(a, b);
  const bool narrow = kernels.narrow && can_stream(b);
  if (a.cols == 0) return kGeneric;
  if (is_fp8_pair(scheme)) {
    return {narrow && can_stream(a) ? Kernel::narrow : kernels.otherwise, scheme, false, false};
  }
  // An fp8 operand has a quick 16-bit path too, which is more precise, and so serves unless the weights are prepared.
  const bool folds = a.kind == Kind::fp8_block || (a.kind == Kind::fp8 && b.tiled && !narrow && !kernels.invariant);
  if (folds && b.kind == Kind::mxfp4 && kernels.otherwise == Kernel::wide) {
    return {Kernel::wide, a.kind == Kind::fp8 ? Scheme::mxfp4_fp8 : Scheme::mxfp4_fp8_blocks, false, false};
  }
  // A stage is summed before its FP32 scale is applied, and the range of an MX operand could overflow that sum.
  if (a.kind == Kind::fp8_block || (is_mx(a.kind) && b.kind == Kind::fp8_block)) return kGeneric;
  if (narrow && suits_widening(product)) return {Kernel::narrow, scheme, false, false, {}, Conversion::widened};
  const bool splits = a.kind == Kind::float16 && !uses_fp16(scheme);
  const Kernel kernel = narrow ? Kernel::narrow : kernels.otherwise;
  return {kernel, scheme, kernel == Kernel::wide || !is_dense(a.kind) || !can_stream(a), splits};
}

std::optional<Route> ordered_route(const Route& route, const Matrix& a) {
  if (route.kernel != Kernel::wide || a.kind != Kind::bfloat16 || !suits_tma(codes_of(a, 1, 0))) return std::nullopt;
  if (route.scheme == Scheme::nvfp4_bf16) return Route{Kernel::wide, Scheme::nvfp4_bf16_ordered, false, false};
  if (route.scheme == Scheme::mxfp4_bf16) return Route{Kernel::wide, Scheme::mxfp4_bf16_ordered, false, false};
  return std::nullopt;
}

std::optional<Route> native_route(const Product& product, const Experts& experts, Backend backend,
                                  const GemmOptions& options) {
  // Invariant bits may not depend on alignment, which decides whether the native kernel can serve.
  if (!is_blackwell(backend) || options.batch_invariant) return std::nullopt;
  const std::optional<Mma> mma = blackwell::mma_for(product, experts, backend);
  if (!mma) return std::nullopt;
  return Route{Kernel::native, {}, false, false, {backend, *mma}};
}

std::string_view describe(Scheme scheme) {
  constexpr std::array<std::string_view, kSchemes> kTexts{"NVFP4 decoded to FP16",
                                                          "NVFP4 decoded to BF16",
                                                          "MXFP4 decoded to BF16",
                                                          "MXFP6 decoded to BF16",
                                                          "MXFP6 bytes decoded to BF16",
                                                          "E4M3 decoded to BF16",
                                                          "E4M3 decoded to BF16, with block scales",
                                                          "E4M3 decoded to FP16",
                                                          "E4M3 decoded to FP16, with block scales",
                                                          "FP8",
                                                          "FP8 with block scales",
                                                          "FP8 with block scales for each weight row",
                                                          "NVFP4 decoded to BF16 in the order of K",
                                                          "MXFP4 decoded to BF16 in the order of K",
                                                          "MXFP4 folded into FP8",
                                                          "MXFP4 folded into FP8, with block scales"};
  return kTexts[static_cast<int>(scheme)];
}

std::string_view describe(Mma mma) {
  constexpr std::array<std::string_view, 4> kTexts{"NVFP4", "MXFP4", "MXFP8, MXFP6, MXFP4 or FP8 in bytes",
                                                   "FP8 with block scales"};
  return kTexts[static_cast<int>(mma)];
}

}  // namespace blockscale::plan
