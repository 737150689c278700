// Which GPU kernel computes a product, and in what form its tokens (rows of a) reach that kernel.
#pragma once

#include "format/experts.hpp"

namespace blockscale::plan {

enum class Kernel : std::uint8_t {
  wide,     ///< Tiles of up to 256 tokens, on wgmma.
  narrow,   ///< Streams the weights past a few tokens, on mma.sync.
  tiled,    ///< The same for 64 tokens, where there is no wide kernel.
  generic,  ///< Any pair, in FP64.
  native,   ///< Two quantized operands, on Blackwell's block-scaled instructions.
};

inline constexpr int kNarrowTokens = 16;

/// What the weights are, and what the tensor cores multiply. The kernels are compiled for each.
enum class Scheme : std::uint8_t {
  nvfp4_f16,
  nvfp4_bf16,
  mxfp4_bf16,
  mxfp6_bf16,
  mxfp6_bytes_bf16,
  e4m3_bf16,
  e4m3_blocks_bf16,  ///< With the FP32 scales of fp8_block.
  e4m3_f16,
  e4m3_blocks_f16,
  fp8_plain,       ///< E4M3 by E4M3, with no block scales.
  fp8_blocks,      ///< The same with block scales, where a tile's weight rows share theirs.
  fp8_row_blocks,  ///< The same where each weight row has its own.
  // Only the wide kernel has the rest.
  nvfp4_bf16_ordered,  ///< Weights are decoded in the order of K, so BF16 tokens are read where they are.
  mxfp4_bf16_ordered,
  mxfp4_fp8,         ///< Weights are decoded to E4M3, with their scales folded in.
  mxfp4_fp8_blocks,  ///< The same where the tokens have block scales.
};

inline constexpr int kSchemes = static_cast<int>(Scheme::mxfp4_fp8_blocks) + 1;

/// The others multiply 16-bit tokens in the order of the weights' decoders.
constexpr bool reads_a_in_place(Scheme scheme) { return scheme >= Scheme::fp8_plain; }
constexpr bool is_fp8_pair(Scheme scheme) { return reads_a_in_place(scheme) && scheme <= Scheme::fp8_row_blocks; }
constexpr bool folds_scales(Scheme scheme) { return scheme >= Scheme::mxfp4_fp8; }
constexpr bool is_ordered(Scheme scheme) {
  return scheme == Scheme::nvfp4_bf16_ordered || scheme == Scheme::mxfp4_bf16_ordered;
}
constexpr bool uses_fp16(Scheme scheme) {
  return scheme == Scheme::nvfp4_f16 || scheme == Scheme::e4m3_f16 || scheme == Scheme::e4m3_blocks_f16;
}
constexpr bool decodes_fp8_blocks(Scheme scheme) {
  return scheme == Scheme::e4m3_blocks_bf16 || scheme == Scheme::e4m3_blocks_f16;
}

/// Only BF16 meets MX operands, and it cannot hold those with the most extreme scales.
constexpr bool may_need_repair(Scheme scheme) {
  return scheme == Scheme::mxfp4_bf16_ordered ||
         (!reads_a_in_place(scheme) && !uses_fp16(scheme) && !decodes_fp8_blocks(scheme));
}

/// Whether the wide kernel has Conversion::in_ring.
constexpr bool can_convert_in_ring(Scheme scheme) { return !reads_a_in_place(scheme) && !decodes_fp8_blocks(scheme); }

/// Whether the narrow kernel has Conversion::held and Conversion::rounded.
constexpr bool can_convert_narrowly(Scheme scheme) { return scheme < Scheme::e4m3_bf16; }

/// Whether it has Conversion::widened.
constexpr bool can_widen(Scheme scheme) { return scheme == Scheme::nvfp4_f16 || scheme == Scheme::mxfp4_bf16; }

/// Returns visit<scheme>().
template <int First = 0, class Visit>
auto with_scheme(Scheme scheme, Visit visit) {
  if constexpr (First + 1 < kSchemes) {
    if (scheme != static_cast<Scheme>(First)) return with_scheme<First + 1>(scheme, visit);
  }
  return visit.template operator()<static_cast<Scheme>(First)>();
}

/// What a native kernel multiplies.
enum class Mma : std::uint8_t {
  nvfp4,
  mxfp4,
  mixed,       ///< Any other pair of the MX formats and fp8.
  fp8_blocks,  ///< E4M3 by E4M3, with FP32 block scales.
};

struct Native {
  Backend backend;
  Mma mma;

  auto operator<=>(const Native&) const = default;
};

/// How a kernel decodes or quantizes a few tokens itself. Only Hopper has the last three, and two of those are the
/// narrow kernel's, for an octet.
enum class Conversion : std::uint8_t {
  none,
  widened,  ///< The narrow kernel reads fp8 where it is, and each warp widens that in its registers.
  held,     ///< A block converts them once, into shared memory. The blocks of a cluster share that out along K.
  rounded,  ///< Each warp rounds BF16 to MXFP8 for itself, a stage at a time.
  in_ring,  ///< Warps of the wide kernel convert each stage into its ring.
};

struct Route {
  Kernel kernel;
  Scheme scheme;
  bool expands;        ///< A first kernel writes the tokens to the workspace.
  bool splits;         ///< FP16 tokens are multiplied as two BF16 parts, since only BF16 has the range of MX scales.
  Native native = {};  ///< For that kernel, in place of a scheme.
  Conversion conversion = Conversion::none;

  auto operator<=>(const Route&) const = default;
};

/// Whether the options allow the narrow kernel.
bool allows_narrow(const GemmOptions& options);

/// Whether a kernel can read an operand straight from memory, in the widest loads that its format allows.
bool can_stream(const Matrix& x);

/// Whether the narrow kernel would take a product with Conversion::widened.
bool suits_widening(const Product& product);

/// The kernels that a call's products may use, the generic one aside.
struct Kernels {
  bool narrow;
  Kernel otherwise;        ///< Wide or tiled.
  bool invariant = false;  ///< Preparing the weights may not change the bits.
};

constexpr Kernel main_kernel(Backend backend) { return backend == Backend::sm90 ? Kernel::wide : Kernel::tiled; }

Route route_of(const Product& product, Kernels kernels);

/// The same product with no expansion, if the wide kernel can read its tokens where they are.
std::optional<Route> ordered_route(const Route& route, const Matrix& a);

/// That of a Blackwell back end's own kernel, if it can serve. Otherwise the product takes sm80's.
std::optional<Route> native_route(const Product& product, const Experts& experts, Backend backend,
                                  const GemmOptions& options);

std::string_view describe(Scheme scheme);
std::string_view describe(Mma mma);

}  // namespace blockscale::plan
