// The product on mma.sync, for any GPU. On Hopper too it serves a few tokens, whose time is that of reading the
// weights.
#pragma once

#include <cuda_runtime_api.h>

#include "format/input.hpp"
#include "plan/routed_plan.hpp"
#include "plan/schedule.hpp"
#include "plan/sm80_plan.hpp"
#include "plan/tile_order.hpp"

namespace blockscale::cuda::sm80 {

using namespace plan::sm80;

struct GroupParams {
  Product product;
  const std::uint8_t* tokens;  ///< Row-major: a itself, or its expansion.
  std::int64_t token_stride;
  const std::uint8_t* token_flags;
  std::uint32_t first_block;
  bool aligned_tokens;  ///< Only the tiled form reads operands that are not.
  bool aligned_weights;
  plan::TileOrder order;
};

struct Params {
  int share_shift;  ///< Two to this power is the number of warps that share a tile.
  std::array<std::uint32_t, plan::kMaxGroups> block_ends;
  int cluster_shift = 0;  ///< Likewise, of the blocks that hold a tile's tokens between them.
  bool quantizes = false;
  /// An earlier launch has waited for the stream's work, so this one need not wait for that launch. The forms
  /// that convert do all the same.
  bool continues_pass = false;
  std::int64_t token_step = 0;        ///< From one expert's tokens to the next one's.
  Experts experts = Experts::none();  ///< If there are any, they share the first group, whose order has their bands.
  std::int32_t expanded_rows_apart = 0;
  Tail tail;
  bool sizes_are_early = false;
  std::uint32_t zero = 0;  ///< That the compiler does not know of.
  QuantizingInput quantizing;
  std::array<GroupParams, plan::kMaxGroups> groups;  ///< Last, so that a launch need send only its own.
};

/// For a Block's tokens. Null if no product takes that route. It is compiled from instance.cu.
template <plan::Scheme S>
const void* kernel(const plan::Route& route, int tokens);

/// The same for routes that hold or round their tokens, from converting/instance.cu. Only Hopper has these.
template <plan::Scheme S>
const void* converting_kernel(plan::Conversion conversion);

/// Once for each device.
cudaError_t load_kernels(bool on_hopper);

/// Runs one pass. `expanded` holds the expansion, if the route has one.
void launch(std::span<const Product> products, const plan::Route& route, const std::byte* expanded,
            const std::optional<QuantizingInput>& quantizing, const plan::Hardware& hardware, cudaStream_t stream);

void launch(const plan::RoutedPlan& plan, const std::byte* expanded, const plan::Hardware& hardware,
            cudaStream_t stream);

}  // namespace blockscale::cuda::sm80
