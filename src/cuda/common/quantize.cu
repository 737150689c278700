// Quantization on any GPU. A thread loads several runs at once and holds them in registers, so a scale that spans no
// more than what a thread block holds, a row or 128 by 128 elements, costs no second read.
#include "cuda/common/ptx.cuh"
#include "cuda/common/runtime.hpp"
#include "cuda/common/sweep.hpp"
#include "cuda/cuda.hpp"

namespace blockscale::cuda {
namespace {

constexpr int kThreads = 256;                         ///< The most in a thread block.
constexpr int kTeam = Fp8Block::kBlock / kRunLength;  ///< A row has a multiple of this many, the longest block's runs.
constexpr int kHeldRuns = 4;

/// The thread blocks that a multiprocessor's registers must fit.
template <class In>
constexpr int kResident = std::is_same_v<In, Float32> ? 2 : 3;

/// The largest magnitude in each group of adjacent lanes, whose size is a power of two. Every thread must call it.
template <int Lanes>
__device__ __forceinline__ float lanes_amax(float amax) {
  for (int step = 1; step < Lanes; step *= 2) amax = larger_magnitude(amax, __shfl_xor_sync(~0U, amax, step));
  return amax;
}

/// The same among the threads of `rows` rows from `first_row` on, of which the caller's is one.
__device__ __forceinline__ float rows_amax(float amax, unsigned first_row, unsigned rows) {
  __shared__ float of_team[kThreads / kTeam];  // NOLINT(modernize-avoid-c-arrays): shared memory has no constructors
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  amax = lanes_amax<kTeam>(amax);
  if (thread % kTeam == 0) of_team[thread / kTeam] = amax;
  __syncthreads();
#pragma unroll
  for (unsigned i = 0; i < kThreads / kTeam; i += kTeam) {
    const unsigned team = i + thread % kTeam;
    if (team < rows * blockDim.x / kTeam) amax = fmaxf(amax, of_team[first_row * blockDim.x / kTeam + team]);
  }
  return lanes_amax<kTeam>(amax);
}

/// Comes before a kernel's first access to global memory. The next kernel may then take all earlier ones as finished.
__device__ __forceinline__ void follow_previous_kernel() {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
}

/// The runs that a thread holds of its row. The blockDim.x threads of a row take turns along a piece of it.
/// Input that is not plain is held as Float32, whatever its own type.
template <class In>
class HeldRuns {
 public:
  __device__ HeldRuns(const Quantizer& quantizer, unsigned batch)
      : quantizer_(quantizer),
        batch_(batch),
        source_(quantizer.source<In>(batch, row(), 0)),
        runs_(row() < quantizer.valid_rows(batch) ? quantizer.runs() : 0) {}

  __device__ static int row() { return blockIdx.x * blockDim.y + threadIdx.y; }
  __device__ static unsigned run(int piece, int i) { return (piece * kHeldRuns + i) * blockDim.x + threadIdx.x; }

  /// Runs that are not valid are held as zeros.
  __device__ void load(int piece) {
    words_ = {};
    if constexpr (std::is_same_v<In, Float32>) {
      if (!quantizer_.input.is_plain()) {
        return each_valid(piece, [&](Words& words, unsigned at) {
          words = bits_as<Words>(quantizer_.read(batch_, row(), static_cast<int>(at)));
        });
      }
    }
    if (is_aligned(source_, sizeof(uint4))) {
      each_valid(piece, [&](Words& words, unsigned at) {
        for (std::size_t i = 0; i < words.size(); ++i)
          words[i] = ptx::load(reinterpret_cast<const uint4*>(source(at)) + i);
      });
    } else {
      each_valid(piece, [&](Words& words, unsigned at) {
        RunBits<In> bits;
        for (int i = 0; i < kRunLength; ++i) bits[i] = source(at)[i];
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
    if (Rules::kFormat == Format::fp8) return 0;  // it has no blocks
    const float amax = Rules::kFiniteAmax ? blockscale::finite_amax<In>(bits(i)) : run_amax<In>(bits(i));
    return lanes_amax<sizes_of(Rules::kFormat).block / kRunLength>(amax);
  }

  template <class Rules>
  __device__ void write(int piece, int i, const Rules& rules, float amax, const RowWriter& writer) const {
    const unsigned at = run(piece, i);
    const QuantizedRun result = at < runs_ ? rules.quantize(widen_run<In>(bits(i)), amax) : QuantizedRun{};
    writer.write_codes(at, result.codes);
    writer.write_scale(at, result.scale);
  }

 private:
  using Bits = In::Bits;
  using Words = WordsOf<RunBits<In>>;

  [[nodiscard]] __device__ RunBits<In> bits(int i) const { return bits_as<RunBits<In>>(words_[i]); }

  [[nodiscard]] __device__ const Bits* source(unsigned at) const { return source_ + std::uint64_t{at} * kRunLength; }

  template <class Load>
  __device__ void each_valid(int piece, Load load) {
#pragma unroll
    for (int i = 0; i < kHeldRuns; ++i) {
      if (run(piece, i) < runs_) load(words_[i], run(piece, i));
    }
  }

  const Quantizer& quantizer_;
  unsigned batch_;
  const Bits* source_;
  unsigned runs_;
  std::array<Words, kHeldRuns> words_;
};

// In every kernel, blockIdx.x goes over rows, y over the pieces of a row and z over batches.
struct Launch {
  Quantizer quantizer;
  int first_batch;
  int pieces;

  [[nodiscard]] __device__ unsigned batch() const { return first_batch + blockIdx.z; }
};

template <class In>
__global__ __launch_bounds__(kThreads, kResident<In>) void find_tensor_amax(const __grid_constant__ Launch launch) {
  const Quantizer& quantizer = launch.quantizer;
  follow_previous_kernel();
  HeldRuns<In> held(quantizer, launch.batch());
  float amax = 0;
  for (int piece = blockIdx.y; piece < launch.pieces; piece += gridDim.y) {
    held.load(piece);
    amax = fmaxf(amax, held.finite_amax());
  }
  amax = rows_amax(amax, 0, blockDim.y);
  if (threadIdx.x == 0 && threadIdx.y == 0) raise_to(quantizer.amax + launch.batch(), bits_as<std::uint32_t>(amax));
}

/// For blocks of one row. If each row has its own global scale, gridDim.y is 1.
template <class In, class Rules>
__global__ __launch_bounds__(kThreads, kResident<In>) void quantize_rows(const __grid_constant__ Launch launch) {
  const Quantizer& quantizer = launch.quantizer;
  follow_previous_kernel();
  HeldRuns<In> held(quantizer, launch.batch());
  int piece = quantizer.by_row() ? launch.pieces - 1 : blockIdx.y;
  float row_amax = 0;
  // A row's amax is sought backwards, which leaves its first piece in the registers. The cache has the others.
  for (;; --piece) {
    held.load(piece);
    if (!quantizer.by_row()) break;
    row_amax = fmaxf(row_amax, held.finite_amax());
    if (piece == 0) break;
  }
  if (quantizer.by_row()) row_amax = rows_amax(row_amax, threadIdx.y, 1);
  const auto rules = quantizer.start_row<Rules>(launch.batch(), held.row(), row_amax, piece == 0 && threadIdx.x == 0);
  const RowWriter writer(quantizer.out, sizes_of(Rules::kFormat, {quantizer.out.storage.codes, 1}), launch.batch(),
                         held.row());
  while (true) {
#pragma unroll
    for (int i = 0; i < kHeldRuns; ++i) held.write(piece, i, rules, held.template block_amax<Rules>(i), writer);
    piece += gridDim.y;
    if (piece >= launch.pieces) break;
    held.load(piece);
  }
}

/// For blocks of 128 by 128, each of which is one piece of a thread block's rows.
template <class In>
__global__ __launch_bounds__(kThreads, kResident<In>) void quantize_squares(const __grid_constant__ Launch launch) {
  const Quantizer& quantizer = launch.quantizer;
  follow_previous_kernel();
  HeldRuns<In> held(quantizer, launch.batch());
  const Fp8BlockRules rules(quantizer.options.rule, {});
  const RowWriter writer(quantizer.out, sizes_of(Format::fp8_block), launch.batch(), held.row());
  for (int piece = blockIdx.y; piece < launch.pieces; piece += gridDim.y) {
    held.load(piece);
    const float amax = rows_amax(held.finite_amax(), 0, blockDim.y);
#pragma unroll
    for (int i = 0; i < kHeldRuns; ++i) held.write(piece, i, rules, amax, writer);
    __syncthreads();  // before the next piece overwrites what rows_amax reads
  }
}

using Kernel = void (*)(Launch);

Kernel amax_kernel(DType dtype) {
  Kernel kernel = nullptr;
  with_dtype(dtype, [&]<class In>(In) { kernel = find_tensor_amax<In>; });
  return kernel;
}

Kernel square_kernel(DType dtype) {
  Kernel kernel = nullptr;
  with_dtype(dtype, [&]<class In>(In) { kernel = quantize_squares<In>; });
  return kernel;
}

Kernel row_kernel(DType dtype, Format format, Rule rule) {
  Kernel kernel = nullptr;
  with_dtype(dtype, [&]<class In>(In) {
    with_rules(format, rule, [&]<class Rules>(std::type_identity<Rules>) { kernel = quantize_rows<In, Rules>; });
  });
  return kernel;
}

/// As few threads as hold a row in as few pieces as it takes.
int threads_along_row(int runs) {
  const int pieces = ceil_div(runs, kThreads * kHeldRuns);
  return round_up(ceil_div(runs, pieces * kHeldRuns), kTeam);
}

void launch(Kernel kernel, const Quantizer& quantizer, const RunExtent& extent, int along_row, cudaStream_t stream) {
  constexpr int kMostBlocks = 65535;  // along y and z
  const dim3 threads(along_row, kThreads / along_row);
  const int pieces = ceil_div(extent.runs, along_row * kHeldRuns);
  const auto batches = static_cast<int>(extent.batches);
  for (int first = 0; first < batches; first += kMostBlocks) {
    const dim3 grid(ceil_div(extent.rows, threads.y), quantizer.by_row() ? 1 : std::min(pieces, kMostBlocks),
                    std::min(batches - first, +kMostBlocks));
    const Launch arguments{quantizer, first, pieces};
    launch_dependent(reinterpret_cast<const void*>(kernel), {grid, threads, 0}, KernelArgument(arguments), stream);
  }
}

}  // namespace

cudaError_t load_quantizers() {
  cudaFuncAttributes unused{};
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    cudaFuncGetAttributes(&unused, amax_kernel(dtype));
    cudaFuncGetAttributes(&unused, square_kernel(dtype));
    for (int format = 0; !name(static_cast<Format>(format)).empty(); ++format) {
      for (const Rule rule : {Rule::b12x, Rule::torchao, Rule::modelopt}) {  // only these have kernels of their own
        cudaFuncGetAttributes(&unused, row_kernel(dtype, static_cast<Format>(format), rule));
      }
    }
  }
  load_sweeps();
  return cudaGetLastError();
}

void quantize(const Quantizer& quantizer, const Context& context) {
  const DeviceScope scope(context.device);
  auto* const stream = static_cast<cudaStream_t>(context.stream);
  const DType dtype = quantizer.input.is_plain() ? quantizer.x.dtype : DType::float32;
  const Destination& out = quantizer.out;
  if (quantizer.by_tensor()) {
    check(cudaMemsetAsync(quantizer.amax, 0, out.shape.batches * sizeof(float), stream), "clearing the workspace");
    launch(amax_kernel(dtype), quantizer, out.filled, threads_along_row(quantizer.runs()), stream);
  }
  if (const int block_rows = sizes_of(out.format, out.storage).block_rows; block_rows != 1) {
    launch(square_kernel(dtype), quantizer, out.filled, kThreads / block_rows, stream);
  } else {
    launch(row_kernel(dtype, out.format, quantizer.options.rule), quantizer, out.scaled,
           threads_along_row(out.scaled.runs), stream);
  }
}

}  // namespace blockscale::cuda
