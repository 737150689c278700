// The second kernel of products whose K was cut. It adds each element's parts in order, and stores the result.
#pragma once

#include <cuda_runtime_api.h>

#include "format/epilogue.hpp"
#include "plan/schedule.hpp"

namespace blockscale::cuda::blackwell {

struct Parts {
  struct Group {
    const float* sums;  ///< [count][m][n]
    int m;
    int n;
    Epilogue epilogue;
  };

  int count;
  int group_count;
  std::array<Group, plan::kMaxGroups> groups;
};

/// Once for each device.
cudaError_t load_add_parts();

void add_parts(const Parts& parts, cudaStream_t stream);

}  // namespace blockscale::cuda::blackwell
