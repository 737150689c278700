// The product for a few tokens, whose time is that of reading the weights.
#pragma once

#include <cuda_runtime_api.h>

#include "format/input.hpp"
#include "plan/narrow_plan.hpp"
#include "plan/routed_plan.hpp"
#include "plan/schedule.hpp"

namespace blockscale::cuda::narrow {

using plan::narrow::kTileRows;
using plan::narrow::kWarps;

struct GroupParams {
  Product product;
  const std::uint8_t* tokens;  ///< Row-major and aligned: a itself, or its expansion.
  std::int64_t token_stride;
  const std::uint8_t* token_flags;
  std::uint32_t first_block;
};

struct Params {
  int share_shift;  ///< Two to this power is the number of warps that share a tile.
  std::array<std::uint32_t, plan::kMaxGroups> block_ends;
  bool quantizes = false;
  std::uint32_t cluster = 1;          ///< The blocks that quantize the tokens together.
  std::uint32_t copies = 1;           ///< Of the quantized tokens: a power of two.
  std::int64_t token_step = 0;        ///< From one copy, or one expert's tokens, to the next.
  Experts experts = Experts::none();  ///< If there are any, they share the first group, and the next three are used.
  std::int32_t expanded_rows_apart = 0;
  std::uint32_t strip_blocks;
  Divisor by_strip_blocks;
  QuantizingInput quantizing;
  Divisor by_row_runs;
  std::array<GroupParams, plan::kMaxGroups> groups;
};

/// Each warp has two slots of tokens. At the end, the same memory holds the warps' sums.
constexpr int shared_bytes(plan::Scheme scheme, int octets) {
  return 2 * kWarps * octets * plan::kOctetBytes / (plan::uses_fp8_cores(scheme) ? 2 : 1);
}

/// For 1 or 2 octets of tokens. Null if no product takes that route. It is compiled from instance.cu.
template <plan::Scheme S>
const void* kernel(bool splits, int octets);

/// Once for each device.
cudaError_t load_kernels();

/// Runs one pass. `expanded` holds the expansion, if the route has one.
void launch(std::span<const Product> products, const plan::Route& route, const std::byte* expanded,
            const std::optional<QuantizingInput>& quantizing, const plan::Hardware& hardware, cudaStream_t stream);

void launch(const plan::RoutedPlan& plan, const std::byte* expanded, const plan::Hardware& hardware,
            cudaStream_t stream);

}  // namespace blockscale::cuda::narrow
