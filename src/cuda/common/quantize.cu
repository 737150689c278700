// Quantization on any GPU. A thread loads several runs at once and holds them in registers, so a scale that spans no
// more than what a thread block holds, a row or 128 by 128 elements, costs no second read.
#include <bit>

#include "cuda/common/runtime.hpp"
#include "cuda/common/sweep.hpp"
#include "cuda/cuda.hpp"

namespace blockscale::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarp = 32;
constexpr int kHeldRuns = 4;

/// The thread blocks that a multiprocessor's registers must fit.
template <class In>
constexpr int kResident = sizeof(typename In::Bits) == 2 ? 3 : 2;

/// The largest magnitude in each aligned group of threads, whose size is a power of two. Every thread must call it.
__device__ __forceinline__ float warp_amax(float amax, int group) {
  for (int step = 1; step < kWarp && step < group; step *= 2) {
    amax = larger_magnitude(amax, __shfl_xor_sync(~0U, amax, step));
  }
  return amax;
}

/// The same for groups that may span warps.
__device__ float group_amax(float amax, int group) {
  __shared__ float of_warp[kThreads / kWarp];  // NOLINT(modernize-avoid-c-arrays): shared memory has no constructors
  amax = warp_amax(amax, group);
  if (group <= kWarp) return amax;
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  const unsigned last = group / kWarp - 1;
  __syncthreads();
  if (thread % kWarp == 0) of_warp[thread / kWarp] = amax;
  __syncthreads();
  return warp_amax(of_warp[(thread / kWarp & ~last) | (thread & last)], group / kWarp);
}

/// The runs that a thread holds of its row. The blockDim.x threads of a row take turns along a piece of it.
template <class In>
class HeldRuns {
 public:
  __device__ HeldRuns(const Quantizer& quantizer, std::int64_t batch)
      : source_(quantizer.source<In>(batch, row(), 0)),
        runs_(row() < quantizer.valid_rows(batch) ? quantizer.runs() : 0) {}

  __device__ static int row() { return blockIdx.x * blockDim.y + threadIdx.y; }
  __device__ static int run(int piece, int i) { return (piece * kHeldRuns + i) * blockDim.x + threadIdx.x; }

  /// Runs that are not valid are held as zeros.
  __device__ void load(int piece) {
    words_ = {};
    if (is_aligned(source_, sizeof(uint4))) {
      each_valid(piece, [](Words& words, const Bits* from) {
        for (std::size_t i = 0; i < words.size(); ++i) words[i] = __ldg(reinterpret_cast<const uint4*>(from) + i);
      });
    } else {
      each_valid(piece, [](Words& words, const Bits* from) {
        RunBits<In> bits;
        for (int i = 0; i < kRunLength; ++i) bits[i] = __ldg(from + i);
        words = bits_as<Words>(bits);
      });
    }
  }

  [[nodiscard]] __device__ float finite_amax() const {
    float amax = 0;
    for (int i = 0; i < kHeldRuns; ++i) amax = fmaxf(amax, blockscale::finite_amax<In>(bits(i)));
    return amax;
  }

  /// The amax of the block, of one row, that a held run is part of. Every thread must call it.
  template <class Rules>
  [[nodiscard]] __device__ float block_amax(int i) const {
    const float amax = Rules::kFiniteAmax ? blockscale::finite_amax<In>(bits(i)) : run_amax(widen_run<In>(bits(i)));
    return warp_amax(amax, sizes_of(Rules::kFormat).block / kRunLength);
  }

  template <class Rules>
  __device__ void write(int piece, int i, const Rules& rules, float amax, const RowWriter& writer) const {
    const int at = run(piece, i);
    const QuantizedRun result = at < runs_ ? rules.quantize(widen_run<In>(bits(i)), amax) : QuantizedRun{};
    writer.write_codes(at, result.codes);
    writer.write_scale(at, result.scale);
  }

 private:
  using Bits = In::Bits;
  using Words = WordsOf<RunBits<In>>;

  [[nodiscard]] __device__ RunBits<In> bits(int i) const { return bits_as<RunBits<In>>(words_[i]); }

  template <class Load>
  __device__ void each_valid(int piece, Load load) {
#pragma unroll
    for (int i = 0; i < kHeldRuns; ++i) {
      if (run(piece, i) < runs_) load(words_[i], source_ + run(piece, i) * kRunLength);
    }
  }

  const Bits* source_;
  int runs_;
  std::array<Words, kHeldRuns> words_;
};

// In every kernel, blockIdx.x goes over rows, y over the pieces of a row and z over batches.

template <class In>
__global__ __launch_bounds__(kThreads, kResident<In>) void find_tensor_amax(const __grid_constant__ Quantizer quantizer,
                                                                            int pieces) {
  for (std::int64_t batch = blockIdx.z; batch < quantizer.x.shape.batches; batch += gridDim.z) {
    HeldRuns<In> held(quantizer, batch);
    float amax = 0;
    for (int piece = blockIdx.y; piece < pieces; piece += gridDim.y) {
      held.load(piece);
      amax = fmaxf(amax, held.finite_amax());
    }
    amax = group_amax(amax, kThreads);
    if (threadIdx.x == 0 && threadIdx.y == 0) raise_to(quantizer.amax + batch, bits_as<std::uint32_t>(amax));
  }
}

/// For blocks of one row. If each row has its own global scale, gridDim.y is 1.
template <class In, class Rules>
__global__ __launch_bounds__(kThreads, kResident<In>) void quantize_rows(const __grid_constant__ Quantizer quantizer,
                                                                         int pieces) {
  const FormatSizes sizes = sizes_of(Rules::kFormat, {quantizer.out.storage.codes, 1});
  for (std::int64_t batch = blockIdx.z; batch < quantizer.x.shape.batches; batch += gridDim.z) {
    HeldRuns<In> held(quantizer, batch);
    float row_amax = 0;
    // Backwards, so that the first piece is left in the registers. The others are read again, from the cache.
    for (int piece = quantizer.by_row() ? pieces - 1 : blockIdx.y; piece >= static_cast<int>(blockIdx.y); --piece) {
      held.load(piece);
      if (quantizer.by_row()) row_amax = fmaxf(row_amax, held.finite_amax());
    }
    if (quantizer.by_row()) row_amax = group_amax(row_amax, blockDim.x);
    const auto rules = quantizer.start_row<Rules>(batch, held.row(), row_amax, blockIdx.y == 0 && threadIdx.x == 0);
    const RowWriter writer(quantizer.out, sizes, batch, held.row());
    for (int piece = blockIdx.y; piece < pieces; piece += gridDim.y) {
      if (piece != blockIdx.y) held.load(piece);
#pragma unroll
      for (int i = 0; i < kHeldRuns; ++i) held.write(piece, i, rules, held.template block_amax<Rules>(i), writer);
    }
  }
}

/// For blocks of 128 by 128, each of which is one piece of a thread block's rows.
template <class In>
__global__ __launch_bounds__(kThreads, kResident<In>) void quantize_squares(const __grid_constant__ Quantizer quantizer,
                                                                            int pieces) {
  for (std::int64_t batch = blockIdx.z; batch < quantizer.x.shape.batches; batch += gridDim.z) {
    HeldRuns<In> held(quantizer, batch);
    const auto rules = quantizer.start_row<Fp8BlockRules>(batch, held.row(), 0, blockIdx.y == 0 && threadIdx.x == 0);
    const RowWriter writer(quantizer.out, sizes_of(Format::fp8_block), batch, held.row());
    for (int piece = blockIdx.y; piece < pieces; piece += gridDim.y) {
      held.load(piece);
      const float amax = group_amax(held.finite_amax(), kThreads);
#pragma unroll
      for (int i = 0; i < kHeldRuns; ++i) held.write(piece, i, rules, amax, writer);
    }
  }
}

using Kernel = void (*)(Quantizer, int);

Kernel amax_kernel(DType dtype) {
  Kernel kernel = nullptr;
  with_dtype(dtype, [&]<class In>(In) { kernel = find_tensor_amax<In>; });
  return kernel;
}

Kernel quantizing_kernel(DType dtype, Format format, bool squares) {
  Kernel kernel = nullptr;
  with_dtype(dtype, [&]<class In>(In) {
    with_rules(format, [&]<class Rules>(std::type_identity<Rules>) {
      kernel = squares ? quantize_squares<In> : quantize_rows<In, Rules>;
    });
  });
  return kernel;
}

/// As few threads as hold a whole row, but those of a block of 128 at least.
int threads_along_row(int runs) {
  const auto wanted = static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(runs, kHeldRuns))));
  return std::clamp(wanted, Fp8Block::kBlock / kRunLength, kThreads);
}

void launch(Kernel kernel, const Quantizer& quantizer, const RunExtent& extent, int along_row, cudaStream_t stream) {
  constexpr int kMostBlocks = 65535;  // along y and z
  const dim3 threads(along_row, kThreads / along_row);
  const int pieces = ceil_div(extent.runs, along_row * kHeldRuns);
  const dim3 grid(ceil_div(extent.rows, threads.y), quantizer.by_row() ? 1 : std::min(pieces, kMostBlocks),
                  std::min<std::int64_t>(extent.batches, kMostBlocks));
  kernel<<<grid, threads, 0, stream>>>(quantizer, pieces);
}

}  // namespace

cudaError_t load_quantizers() {
  cudaFuncAttributes unused{};
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    cudaFuncGetAttributes(&unused, amax_kernel(dtype));
    cudaFuncGetAttributes(&unused, quantizing_kernel(dtype, Format::fp8_block, true));
    for (int format = 0; !name(static_cast<Format>(format)).empty(); ++format) {
      cudaFuncGetAttributes(&unused, quantizing_kernel(dtype, static_cast<Format>(format), false));
    }
  }
  load_sweeps();
  return cudaGetLastError();
}

void quantize(const Quantizer& quantizer, const Context& context) {
  const DeviceScope scope(context.device);
  auto* const stream = static_cast<cudaStream_t>(context.stream);
  const DType dtype = quantizer.x.dtype;
  const QuantizedOutput& out = quantizer.out;
  if (quantizer.by_tensor()) {
    check(cudaMemsetAsync(quantizer.amax, 0, out.shape.batches * sizeof(float), stream), "clearing the workspace");
    launch(amax_kernel(dtype), quantizer, runs_of(out.shape), threads_along_row(quantizer.runs()), stream);
  }
  const FormatSizes sizes = sizes_of(out.format, out.storage);
  const RunExtent extent = scaled_runs_of(out, sizes);
  const bool squares = sizes.block_rows != 1;
  launch(quantizing_kernel(dtype, out.format, squares), quantizer, extent,
         squares ? kThreads / sizes.block_rows : threads_along_row(extent.runs), stream);
  check(cudaGetLastError(), "launching the quantizer");
}

}  // namespace blockscale::cuda

// Until CMakeLists.txt lists it.
#define kThreads kSweepThreads
#include "cuda/common/sweep.cu"
