#include "cuda/common/decoders.cuh"
#include "cuda/common/expand.hpp"
#include "cuda/common/ptx.cuh"
#include "cuda/common/repair.cuh"
#include "cuda/common/runtime.hpp"
#include "format/divisor.hpp"
#include "plan/schedule.hpp"

namespace blockscale::cuda {
namespace {

using plan::kOctet;
using plan::kOctetBytes;
using plan::kStageK;

// One of these blocks fits in the registers that the wide kernel's block leaves, so the two kernels can overlap.
constexpr int kWarps = 4;
constexpr int kRegisters = 48;

struct Source {
  Matrix a;
  std::byte* to;
  std::uint32_t stages;
  Divisor by_stages;
  std::uint32_t first_task;
  std::uint32_t first_inspection;  ///< The tasks from this one on each make the flag of a row.
  bool aligned;
};

/// A task is one warp's work: one stage of one octet, or one flag.
struct Params {
  bool fp16;
  bool splits;
  bool row_major;
  std::array<std::uint32_t, plan::kMaxGroups> task_ends;
  std::array<Source, plan::kMaxGroups> sources;
};

/// Lane l has a run of row l / 4, as it has of a weight row in the product. So each pair that it makes is its word of
/// one of the 8x8 matrices that the tensor cores read.
class Expander {
 public:
  __device__ Expander(const Params& params, const Source& source, unsigned task) : params_(params), a_(source.a) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned octet = source.by_stages.divide(task);
    const unsigned stage = task - octet * source.stages;
    row_ = static_cast<int>(octet * kOctet + lane / 4);
    col_ = static_cast<int>(stage * kStageK + lane % 4 * kRun);
    present_ = row_ < a_.rows ? a_.cols - col_ : 0;
    codes_ = a_.codes + row_ * a_.code_stride + col_ / 8 * std::int64_t{a_.bits};
    scales_ = a_.scales == nullptr || present_ <= 0 ? nullptr : a_.scale_at(row_, col_);
    const std::int64_t place = std::int64_t{params.splits ? 2 * stage : stage} * ceil_div(a_.rows, kOctet) + octet;
    to_ = source.to + (params.row_major ? (std::int64_t{row_} * source.stages * kStageK + col_) * 2
                                        : place * kOctetBytes + lane * sizeof(std::uint32_t));
  }

  __device__ void aligned() const {
    const Kind kind = a_.kind;
    if (is_dense(kind)) {
      const auto values = load_run<16, uint4>(codes_, present_);
#pragma unroll
      for (int eighth = 0; eighth < 4; ++eighth) write_values(eighth, reorder(eighth_of(values, eighth)));
    } else if (kind == Kind::nvfp4) {
      params_.fp16 ? decode<Nvfp4ToF16>() : decode<Nvfp4ToBf16>();
    } else if (kind == Kind::mxfp4) {
      decode<Mxfp4ToBf16>();
    } else if (kind == Kind::mxfp8 || kind == Kind::fp8) {
      params_.fp16 ? decode<E4m3ToF16>() : decode<E4m3ToBf16>();
    } else {
      a_.bits == 6 ? decode<Mxfp6ToBf16<6>>() : decode<Mxfp6ToBf16<8>>();
    }
  }

  /// An element at a time.
  __device__ void unaligned() const {
#pragma unroll 1
    for (int eighth = 0; eighth < 4; ++eighth) {
      uint4 values{};
#pragma unroll 1
      for (int i = 8 * eighth; i < 8 * eighth + 8 && i < present_; ++i) {
        const float value = a_.element(row_, col_ + i) * a_.scale(row_, col_ + i) * (1 / shortfall(a_.kind));
        const std::uint32_t bits = params_.fp16 ? Float16::narrow(value) : BFloat16::narrow(value);
        values = {__funnelshift_r(values.x, values.y, 16), __funnelshift_r(values.y, values.z, 16),
                  __funnelshift_r(values.z, values.w, 16), __funnelshift_r(values.w, bits, 16)};
      }
      write_values(eighth, reorder(values));
    }
  }

 private:
  template <class Decoder>
  __device__ void decode() const {
    constexpr int kBits = Decoder::kBits;
    const auto run = load_run<kBits, std::conditional_t<kBits == 8, uint4, uint2>>(codes_, present_);
    std::uint32_t bytes = Decoder::kBlank;
    if (scales_ != nullptr) {
      bytes = scales_[0] | (Decoder::kScaleBytes == 2 && present_ > Nvfp4::kBlock ? scales_[1] * 256U : 0U);
    }
    auto scale = Decoder::scale(bytes);
    if constexpr (Decoder::kHasLimits) {
      if (bytes == E8M0::kNan) scale = bits_as<typename Decoder::Scale>(~0U);
    }
    const Decoder decoder(a_.kind);
#pragma unroll
    for (int eighth = 0; eighth < 4; ++eighth) write(to_, eighth, decoder.decode(run, scale, eighth));
  }

  __device__ void write_values(int eighth, uint4 values) const {
    if (!params_.splits) return write(to_, eighth, values);
    write(to_, eighth, bf16_part(values, 0));
    write(to_ + std::int64_t{ceil_div(a_.rows, kOctet)} * kOctetBytes, eighth, bf16_part(values, 1));
  }

  __device__ void write(std::byte* to, int eighth, uint4 pairs) const {
    if (params_.row_major) {
      reinterpret_cast<uint4*>(to)[eighth] = reorder(pairs);
      return;
    }
    const auto words = bits_as<std::array<std::uint32_t, 4>>(pairs);
#pragma unroll
    for (int i = 0; i < 4; ++i) reinterpret_cast<std::uint32_t*>(to)[(eighth * 4 + i) * 32] = words[i];
  }

  const Params& params_;
  const Matrix& a_;
  int row_;
  int col_;
  int present_;
  const std::uint8_t* codes_;
  const std::uint8_t* scales_;
  std::byte* to_;
};

/// BF16 holds NaN, so rows of padding stay on the fast path.
__device__ void inspect(const Source& source, int row) {
  const bool fits = row >= source.a.rows || row_fits_bf16(source.a, row, true);
  const std::int64_t values = std::int64_t{source.first_inspection - source.first_task} * kOctetBytes;
  if (threadIdx.x % 32 == 0) source.to[values + row] = std::byte{!fits};
}

__global__ __maxnreg__(kRegisters) void expand_tokens(const __grid_constant__ Params params) {
  // The narrow kernel reads nothing before it waits, and may as well start to fetch its weights.
  if (params.row_major) ptx::allow_next_kernel();
  const unsigned task = blockIdx.x * kWarps + __shfl_sync(~0U, threadIdx.x / 32, 0);
  unsigned group = 0;
#pragma unroll
  for (const std::uint32_t end : params.task_ends) group += task >= end ? 1 : 0;
  if (group == plan::kMaxGroups) return;

  const Source& source = params.sources[group];
  const Expander expander(params, source, task - source.first_task);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (task >= source.first_inspection) {
    inspect(source, static_cast<int>(task - source.first_inspection));
  } else if (source.aligned) {
    expander.aligned();
  } else {
    expander.unaligned();
  }
}

}  // namespace

cudaError_t configure_expansion() {
  // Kernels share a multiprocessor only if they agree on how its memory is split between L1 and shared memory.
  return cudaFuncSetAttribute(expand_tokens, cudaFuncAttributePreferredSharedMemoryCarveout,
                              cudaSharedmemCarveoutMaxShared);
}

void expand(std::span<const Product> products, const plan::Route& route, std::byte* to, cudaStream_t stream) {
  const bool narrow = route.kernel == plan::Kernel::narrow;
  plan::for_each_share(products, [&](std::span<const Product> launched) {
    Params params{plan::uses_fp16(route.scheme) || route.splits,
                  route.splits && !narrow,
                  narrow,

                  {},
                  {}};
    std::uint32_t tasks = 0;  // nearly each writes 2 KB of a workspace that exists, so 31 bits count them
    for (std::size_t g = 0; g < plan::kMaxGroups; ++g) {
      if (g < launched.size()) {
        const Matrix& a = launched[g].a;
        const std::uint32_t stages = plan::stage_count(a.cols);
        const std::uint32_t octets = ceil_div(a.rows, kOctet);
        params.sources[g] = {a,
                             to,
                             stages,
                             Divisor::of(stages),
                             tasks,
                             tasks + stages * octets,
                             rows_aligned(a.codes, a.code_stride, a.bits < 8 ? 8 : 16)};
        tasks += (stages + (is_mx(a.kind) ? kOctet : 0)) * octets;
        to += plan::expanded_bytes(a, route);
      }
      params.task_ends[g] = tasks;
    }
    launch_dependent(reinterpret_cast<const void*>(expand_tokens),
                     {static_cast<int>(ceil_div(tasks, kWarps)), 32 * kWarps, 0}, &params, stream);
  });
}

}  // namespace blockscale::cuda
