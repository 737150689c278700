// The kernels around the products of a layer of experts. Their time is that of their round trips to memory.
#include <algorithm>

#include "cuda/common/ptx.cuh"
#include "cuda/common/runtime.hpp"
#include "cuda/common/slots.hpp"
#include "cuda/cuda.hpp"

namespace blockscale::cuda {
namespace {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;
constexpr int kMostSortThreads = kLanes * kLanes;
constexpr int kCombineThreads = 128;

// How many loads a thread has in flight.
constexpr int kSortDepth = 16;
constexpr std::array kCombineDepths{4, 8, 16};

/// What a lane finds in slots that are kLanes apart, with a bit for each.
struct Marks {
  unsigned own = 0;
  unsigned lower = 0;   ///< They are those of lower experts.
  unsigned unused = 0;  ///< Their ids name no expert.
};

template <class Id, int Depth>
__device__ __forceinline__ Marks mark(const SlotSort& sort, int first, int end, unsigned expert) {
  std::array<std::make_unsigned_t<Id>, Depth> ids;  // so that negative ones are too large
#pragma unroll
  for (int j = 0; j < Depth; ++j) {
    ids[j] = static_cast<const Id*>(sort.ids.data)[sort.id_offset(min(first + j * kLanes, end - 1))];
  }
  Marks marks;
#pragma unroll
  for (int j = 0; j < Depth; ++j) {
    marks.own |= ids[j] == expert ? 1U << j : 0;
    marks.lower |= ids[j] < expert ? 1U << j : 0;
    marks.unused |= sort.is_expert(ids[j]) ? 0 : 1U << j;
  }
  const unsigned present = (1U << min((end - first + kLanes - 1) / kLanes, Depth)) - 1;
  return {marks.own & present, marks.lower & present, marks.unused & present};
}

/// A block serves one expert, and reads every id, so that blocks share nothing. Each warp has a run of the slots.
template <class Id, int Depth>
__global__ __launch_bounds__(kMostSortThreads, 1) void sort_by_expert(const __grid_constant__ SlotSort sort) {
  constexpr int kStep = Depth * kLanes;
  __shared__ std::array<uint2, kLanes> counts;  // each warp's slots of lower experts, and of this one
  const unsigned expert = blockIdx.x;
  const auto warps = static_cast<int>(blockDim.x / kLanes);
  const auto warp = static_cast<int>(threadIdx.x / kLanes);
  const auto lane = static_cast<int>(threadIdx.x % kLanes);
  const int share = ceil_div(sort.slots, kMostSortThreads) * kLanes;
  const int begin = warp * share;
  const int end = min(begin + share, sort.slots);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  Marks marks;
  uint2 count{0, 0};
#pragma unroll 1
  for (int first = begin; first < end; first += kStep) {
    marks = mark<Id, Depth>(sort, first + lane, end, expert);
    count = {count.x + __popc(marks.lower), count.y + __popc(marks.own)};
  }
  count = {__reduce_add_sync(kAllLanes, count.x), __reduce_add_sync(kAllLanes, count.y)};
  if (lane == 0) counts[warp] = count;
  __syncthreads();
  count = lane < warps ? counts[lane] : uint2{0, 0};
  auto row = static_cast<int>(__reduce_add_sync(kAllLanes, count.x + (lane < warp ? count.y : 0)));

#pragma unroll 1
  for (int first = begin; first < end; first += kStep) {
    if (share > kStep) marks = mark<Id, Depth>(sort, first + lane, end, expert);  // or else they are still held
    const auto lowest_slot = [&](unsigned mask) { return first + lane + (__ffs(mask) - 1) * kLanes; };
    for (unsigned left = __reduce_or_sync(kAllLanes, marks.own); left != 0; left &= left - 1) {
      const bool is_own = (marks.own & left & -left) != 0;
      const unsigned owners = __ballot_sync(kAllLanes, is_own);
      if (is_own) sort.place(lowest_slot(left), row + __popc(owners & ((1U << lane) - 1)));
      row += __popc(owners);
    }
    for (unsigned left = expert == 0 ? marks.unused : 0; left != 0; left &= left - 1)
      sort.rows[lowest_slot(left)] = kNoRow;
  }
  if (threadIdx.x == blockDim.x - 1) sort.ends[expert] = row;
}

struct CombineParams {
  SlotCombine combine;
  std::uint32_t blocks_across;
  Divisor by_blocks_across;
};

/// A thread has one piece of a token. A product lets this kernel start only once the sort has ended.
template <class Result, class Weight, int Depth>
__global__ __launch_bounds__(kCombineThreads, 1) void combine_pieces(const __grid_constant__ CombineParams params) {
  const std::uint32_t token = params.by_blocks_across.divide(blockIdx.x);
  const std::uint32_t piece = (blockIdx.x - token * params.blocks_across) * kCombineThreads + threadIdx.x;
  const auto col = static_cast<int>(piece * SlotCombine::kWidth);
  if (col >= params.combine.out.shape.cols) return;
  params.combine.write_piece<Result, Weight, Depth>(token, col, [] {
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
  });
}

template <class Id>
const void* sort_kernel(int slots) {
  return reinterpret_cast<const void*>(slots <= kMostSortThreads ? sort_by_expert<Id, 1>
                                                                 : sort_by_expert<Id, kSortDepth>);
}

template <class Result, class Weight>
const void* combine_kernel(int top_k) {
  return reinterpret_cast<const void*>(top_k <= kCombineDepths[0] ? combine_pieces<Result, Weight, kCombineDepths[0]>
                                       : top_k <= kCombineDepths[1]
                                           ? combine_pieces<Result, Weight, kCombineDepths[1]>
                                           : combine_pieces<Result, Weight, kCombineDepths[2]>);
}

const void* combine_kernel(DType results, DType weights, int top_k) {
  const void* kernel = nullptr;
  with_dtype(weights, [&]<class Weight>(Weight) {
    kernel =
        results == DType::float16 ? combine_kernel<Float16, Weight>(top_k) : combine_kernel<BFloat16, Weight>(top_k);
  });
  return kernel;
}

}  // namespace

cudaError_t load_slot_kernels() {
  cudaFuncAttributes unused{};
  for (const int slots : {kMostSortThreads, kMostSortThreads + 1}) {
    cudaFuncGetAttributes(&unused, sort_kernel<std::int32_t>(slots));
    cudaFuncGetAttributes(&unused, sort_kernel<std::int64_t>(slots));
  }
  for (const DType results : {DType::float16, DType::bfloat16}) {
    for (const DType weights : {DType::float32, DType::float16, DType::bfloat16}) {
      for (const int depth : kCombineDepths) cudaFuncGetAttributes(&unused, combine_kernel(results, weights, depth));
    }
  }
  return cudaGetLastError();
}

void sort_slots(const SlotSort& sort, const Context& context) {
  const DeviceScope scope(context.device);
  launch_dependent(sort.ids.is_int64 ? sort_kernel<std::int64_t>(sort.slots) : sort_kernel<std::int32_t>(sort.slots),
                   {dim3(sort.experts), dim3(std::min(round_up(sort.slots, kLanes), kMostSortThreads)), 0},
                   KernelArgument(sort), static_cast<cudaStream_t>(context.stream));
}

void combine_slots(const SlotCombine& combine, const Context& context) {
  const DeviceScope scope(context.device);
  const Shape& shape = combine.out.shape;
  const auto across = static_cast<std::uint32_t>(ceil_div(shape.cols, kCombineThreads * SlotCombine::kWidth));
  const CombineParams params{combine, across, Divisor::of(across)};
  // The limits on rows and on elements keep the blocks below 2^31.
  launch_dependent(combine_kernel(combine.dtype, combine.weights.dtype, combine.top_k),
                   {static_cast<unsigned>(shape.rows * across), kCombineThreads, 0}, KernelArgument(params),
                   static_cast<cudaStream_t>(context.stream));
}

}  // namespace blockscale::cuda
