// The product for a few tokens, whose time is that of reading the weights.
#pragma once

#include <cuda_runtime_api.h>

#include "plan/expansion.hpp"
#include "plan/narrow_plan.hpp"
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
  std::array<GroupParams, plan::kMaxGroups> groups;
};

/// Each warp has two slots of tokens. At the end, the same memory holds the warps' sums.
constexpr int shared_bytes(plan::Scheme scheme, int octets) {
  return 2 * kWarps * octets * plan::kOctetBytes / (plan::uses_fp8_cores(scheme) ? 2 : 1);
}

/// The kernel of a route, for 1 or 2 octets of tokens. Null if no product takes that route.
const void* kernel_of(plan::Scheme scheme, bool splits, int octets);

/// Once for each device.
cudaError_t load_kernels();

/// Runs one pass. `expanded` holds the expansion, if the route has one.
void launch(std::span<const Product> products, const plan::Route& route, const std::byte* expanded,
            const plan::Hardware& hardware, cudaStream_t stream);

}  // namespace blockscale::cuda::narrow
