// The one place that uses threads.
#pragma once

#include <cstdint>
#include <functional>

namespace blockscale::cpu {

/// The threads that parallel_for would use now. OMP_NUM_THREADS sets it.
int thread_count();

/// Runs task(0) to task(count - 1), each on whichever thread is free, and throws what a task threw.
void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& task);

}  // namespace blockscale::cpu
