// Turns products into the narrow kernel's arguments.
#include "cuda/common/expand.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/narrow/narrow.hpp"

namespace blockscale::cuda::narrow {

cudaError_t load_kernels() {
  cudaFuncAttributes unused{};
  for (int scheme = 0; scheme < plan::kSchemes; ++scheme) {
    for (int variant = 0; variant < 4; ++variant) {
      const void* kernel = kernel_of(static_cast<plan::Scheme>(scheme), variant >= 2, 1 + variant % 2);
      if (kernel != nullptr) cudaFuncGetAttributes(&unused, kernel);
    }
  }
  return cudaGetLastError();
}

void launch(std::span<const Product> products, const plan::Route& route, const std::byte* expanded,
            cudaStream_t stream) {
  plan::for_each_share(products, [&](std::span<const Product> launched) {
    Params params;
    params.ahead = 2;
    params.mode = 0;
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
      params.block_ends[g] = blocks += ceil_div(launched[g].b.rows, kTileRows);
      tokens = std::max(tokens, a.rows);
    }
    launch_dependent(kernel_of(route.scheme, route.splits, ceil_div(tokens, plan::kOctet)),
                     {static_cast<int>(blocks), 32 * kWarps, 0}, &params, stream);
  });
}

}  // namespace blockscale::cuda::narrow
