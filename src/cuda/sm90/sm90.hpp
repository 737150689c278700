// The product for any number of tokens, on Hopper's wgmma.
#pragma once

#include <cuda_runtime_api.h>

#include "format/input.hpp"
#include "plan/backend.hpp"
#include "plan/routed_plan.hpp"

namespace blockscale::cuda::sm90 {

/// Lets the kernels use their shared memory on the current device.
cudaError_t configure_kernels();

/// How many clusters of a size the current device runs at once. The kernels have been configured.
int resident_clusters(int size);

/// Runs one pass. `expanded` holds the expansion, if the route has one.
void launch(std::span<const Product> products, const plan::Route& route, const std::byte* expanded,
            const std::optional<QuantizingInput>& quantizing, const plan::Hardware& hardware,
            const GemmOptions& options, cudaStream_t stream);

void launch(const plan::RoutedPlan& plan, const std::byte* expanded, const plan::Hardware& hardware,
            cudaStream_t stream);

}  // namespace blockscale::cuda::sm90
