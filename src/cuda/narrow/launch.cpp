// Turns products into the narrow kernel's arguments.
#include <bit>

#include "cuda/common/expand.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/narrow/narrow.hpp"

namespace blockscale::cuda::narrow {

cudaError_t load_kernels() {
  for (int scheme = 0; scheme < plan::kSchemes; ++scheme) {
    for (int variant = 0; variant < 4; ++variant) {
      const auto which = static_cast<plan::Scheme>(scheme);
      const int octets = 1 + variant % 2;
      if (const void* kernel = kernel_of(which, variant >= 2, octets)) {
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes(which, octets));
      }
    }
  }
  return cudaGetLastError();
}

void launch(std::span<const Product> products, const plan::Route& route, const std::byte* expanded,
            const plan::Hardware& hardware, cudaStream_t stream) {
  plan::for_each_share(products, [&](std::span<const Product> launched) {
    const int warps_a_tile = plan::narrow::warps_a_tile(launched, hardware);
    Params params;
    params.share_shift = std::countr_zero<unsigned>(warps_a_tile);
    params.block_ends.fill(~0U);
    std::uint32_t blocks = 0;
    int tokens = 0;
    for (std::size_t g = 0; g < launched.size(); ++g) {
      const Matrix& a = launched[g].a;
      GroupParams& group = params.groups[g] = {launched[g], a.codes, a.code_stride, nullptr, blocks};
      if (route.expands) {
        group.tokens = reinterpret_cast<const std::uint8_t*>(expanded);
        group.token_stride = std::int64_t{2} * plan::stage_count(a.cols) * plan::kStageK;
        group.token_flags = flags_of(expanded, a, route);
        expanded += plan::expanded_bytes(a, route);
      }
      params.block_ends[g] = blocks += ceil_div(launched[g].b.rows, plan::narrow::block_rows(warps_a_tile));
      tokens = std::max(tokens, a.rows);
    }
    const int octets = ceil_div(tokens, plan::kOctet);
    launch_dependent(kernel_of(route.scheme, route.splits, octets),
                     {static_cast<int>(blocks), 32 * kWarps, shared_bytes(route.scheme, octets)}, &params, stream);
  });
}

}  // namespace blockscale::cuda::narrow
