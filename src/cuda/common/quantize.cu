// Quantization and dequantization on any GPU. A thread takes a block of 16 elements.
#include "cuda/common/runtime.hpp"
#include "cuda/cuda.hpp"

namespace blockscale::cuda {
namespace {

constexpr unsigned kThreads = 256;

/// Lays threads over [batches][rows][blocks]: x along a row, y over rows, z over batches.
struct Sweep {
  std::int64_t batches;
  ScaleExtent extent;

  /// A power of two, so that short rows share a warp.
  [[nodiscard]] dim3 threads() const {
    unsigned along_row = 1;
    while (along_row < 32 && along_row < extent.blocks) along_row *= 2;
    return {along_row, kThreads / along_row};
  }

  /// Enough thread blocks to fill any GPU several times; each then loops.
  [[nodiscard]] dim3 grid() const {
    constexpr std::int64_t kEnough = 8192;
    const auto part = [](std::int64_t wanted, std::int64_t most) {
      return static_cast<unsigned>(std::clamp<std::int64_t>(wanted, 1, most));
    };
    const unsigned x = part(ceil_div(extent.blocks, threads().x), kEnough);
    const unsigned y = part(ceil_div(extent.rows, threads().y), kEnough / x);
    return {x, y, part(batches, kEnough / x / y)};
  }

  template <class Visit>
  __device__ void each_batch(Visit visit) const {
    for (std::int64_t batch = blockIdx.z; batch < batches; batch += gridDim.z) visit(batch);
  }

  template <class Visit>
  __device__ static void each_row(std::int64_t rows, Visit visit) {
    for (int row = blockIdx.y * blockDim.y + threadIdx.y; row < rows; row += gridDim.y * blockDim.y) visit(row);
  }

  template <class Visit>
  __device__ void each_block_of_row(Visit visit) const {
    for (int block = blockIdx.x * blockDim.x + threadIdx.x; block < extent.blocks; block += gridDim.x * blockDim.x) {
      visit(block);
    }
  }

  template <class Visit>
  __device__ void each_block(Visit visit) const {
    each_batch([&](std::int64_t batch) {
      each_row(extent.rows, [&](int row) { each_block_of_row([&](int block) { visit(batch, row, block); }); });
    });
  }
};

/// Raises `*target` to the largest value among the threads that are here with the same target.
__device__ void raise_to(std::uint32_t* target, std::uint32_t value) {
  const unsigned peers = __match_any_sync(__activemask(), reinterpret_cast<std::uintptr_t>(target));
  value = __reduce_max_sync(peers, value);
  const unsigned lane = (threadIdx.y * blockDim.x + threadIdx.x) % 32;
  if (lane == __ffs(static_cast<int>(peers)) - 1 && value > __ldcg(target)) atomicMax(target, value);
}

template <class In>
__global__ __launch_bounds__(kThreads) void find_amax(const __grid_constant__ Quantizer quantizer, Sweep sweep) {
  const bool by_row = quantizer.options.global_scale == GlobalScaleMode::row;
  sweep.each_batch([&](std::int64_t batch) {
    std::uint32_t largest = 0;
    Sweep::each_row(quantizer.valid_rows(batch), [&](int row) {
      sweep.each_block_of_row([&](int block) { largest = max(largest, quantizer.finite_amax<In>(batch, row, block)); });
      if (by_row) {
        raise_to(quantizer.amax_of(batch, row), largest);
        largest = 0;
      }
    });
    if (!by_row) raise_to(quantizer.amax_of(batch, 0), largest);
  });
}

template <class In>
__global__ __launch_bounds__(kThreads) void quantize_blocks(const __grid_constant__ Quantizer quantizer, Sweep sweep) {
  sweep.each_block([&](std::int64_t batch, int row, int block) { quantizer.write_block<In>(batch, row, block); });
  if (blockIdx.x != 0 || threadIdx.x != 0) return;
  const Shape scales = quantizer.global_scales();
  Sweep{scales.batches, {}}.each_batch([&](std::int64_t batch) {
    Sweep::each_row(scales.rows, [&](int row) { quantizer.write_global_scale(batch, row); });
  });
}

template <class Out>
__global__ __launch_bounds__(kThreads) void dequantize_blocks(const __grid_constant__ QuantizedView q,
                                                              const __grid_constant__ DenseOutput out, Sweep sweep) {
  sweep.each_block([&](std::int64_t batch, int row, int block) { dequantize_block<Out>(q, out, batch, row, block); });
}

}  // namespace

cudaError_t load_quantizers() {
  cudaFuncAttributes unused{};
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    with_dtype(dtype, [&]<class Dense>(Dense) {
      cudaFuncGetAttributes(&unused, find_amax<Dense>);
      cudaFuncGetAttributes(&unused, quantize_blocks<Dense>);
      cudaFuncGetAttributes(&unused, dequantize_blocks<Dense>);
    });
  }
  return cudaGetLastError();
}

void quantize(const Quantizer& quantizer, const Context& context) {
  const DeviceScope scope(context.device);
  auto* const stream = static_cast<cudaStream_t>(context.stream);
  const Shape& shape = quantizer.x.shape;
  with_dtype(quantizer.x.dtype, [&]<class In>(In) {
    if (const std::size_t bytes = quantize_workspace(shape, quantizer.options); bytes != 0) {
      check(cudaMemsetAsync(quantizer.amax, 0, bytes, stream), "clearing the workspace");
      const Sweep sweep{shape.batches, {shape.rows, quantizer.blocks()}};
      find_amax<In><<<sweep.grid(), sweep.threads(), 0, stream>>>(quantizer, sweep);
    }
    const Sweep sweep{shape.batches, quantizer.extent()};
    quantize_blocks<In><<<sweep.grid(), sweep.threads(), 0, stream>>>(quantizer, sweep);
  });
  check(cudaGetLastError(), "launching the quantizer");
}

void dequantize(const QuantizedView& q, const DenseOutput& out, const Context& context) {
  const DeviceScope scope(context.device);
  const Sweep sweep{q.shape.batches, {q.shape.rows, q.shape.cols / Nvfp4::kBlock}};
  with_dtype(out.dtype, [&]<class Out>(Out) {
    dequantize_blocks<Out>
        <<<sweep.grid(), sweep.threads(), 0, static_cast<cudaStream_t>(context.stream)>>>(q, out, sweep);
  });
  check(cudaGetLastError(), "launching the dequantizer");
}

}  // namespace blockscale::cuda
