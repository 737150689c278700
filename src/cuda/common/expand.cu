#include "cuda/common/expand.hpp"
#include "cuda/common/ptx.cuh"
#include "cuda/common/repair.cuh"
#include "cuda/common/runtime.hpp"
#include "cuda/common/token_decoders.cuh"
#include "format/divisor.hpp"
#include "plan/schedule.hpp"

namespace blockscale::cuda {
namespace {

using plan::kOctet;
using plan::kOctetBytes;
using plan::kStageK;

// One of these blocks fits in the registers that the wide kernel's block leaves, so the two kernels can overlap.
constexpr int kWarps = 4;
constexpr int kRegisters = 56;

/// What all of a launch's expansions look like.
struct Form {
  bool fp16;
  bool splits;
  bool row_major;
};

/// One expansion.
struct Source {
  Matrix a;
  std::byte* to;
  std::uint32_t octets;
  std::uint32_t stages;
  Divisor by_tasks;  ///< Of an octet.
  bool aligned;

  /// A task is one warp's work on an octet: one stage, or the flag of one row.
  [[nodiscard]] BLOCKSCALE_INLINE std::uint32_t tasks() const { return stages + (is_mx(a.kind) ? kOctet : 0); }
};

struct Params {
  Form form;
  std::array<std::uint32_t, plan::kMaxGroups + 1> first_tasks;
  std::array<Source, plan::kMaxGroups> sources;
};

struct RoutedParams {
  Form form;
  Source source;
  Experts experts;
  std::uint32_t octets_apart;    ///< Of masked experts.
  std::uint32_t covered_octets;  ///< Of each of those, or else of all rows. Warps loop over any more.
};

/// Lane l has a run of row l / 4, as it has of a weight row in the product. So each pair that it makes is its word of
/// one of the 8x8 matrices that the tensor cores read.
class Expander {
 public:
  /// `row` is the lane's in a, or negative for padding. `octet` is its place in the expansion.
  __device__ Expander(const Form& form, const Source& source, const Matrix& a, int row, unsigned octet, unsigned stage)
      : form_(form), source_(source), a_(a), row_(row) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned col = stage * kStageK + lane % 4 * kRun;  // a signed one takes longer to divide
    col_ = static_cast<int>(col);
    present_ = row >= 0 ? a_.cols - col_ : 0;
    codes_ = a_.codes + row_ * a_.code_stride + col / 8 * std::int64_t{a_.bits};
    scales_ = a_.scales == nullptr || present_ <= 0 ? nullptr : a_.scale_at(static_cast<unsigned>(row), col);
    const std::int64_t place = std::int64_t{form.splits ? 2 * stage : stage} * source.octets + octet;
    to_ = source.to + (form.row_major ? (std::int64_t{octet * kOctet + lane / 4} * source.stages * kStageK + col) * 2
                                      : place * kOctetBytes + lane * sizeof(std::uint32_t));
  }

  /// It calls wait() just before its first load, so that the code for its operand has been fetched by then.
  template <class Wait>
  __device__ void run(Wait wait) const {
    if (!source_.aligned) {
      wait();
      unaligned();
    } else if (is_dense(a_.kind)) {
      wait();
      copy();
    } else {
      with_token_decoder(a_, form_.fp16, [&](const auto& decoder) BLOCKSCALE_INLINE_LAMBDA {
        wait();
        decode(decoder);
      });
    }
  }

 private:
  __device__ void copy() const {
    const auto values = load_run<16, uint4>(codes_, present_);
#pragma unroll
    for (int eighth = 0; eighth < 4; ++eighth) write_values(eighth, reorder(eighth_of(values, eighth)));
  }

  /// An element at a time.
  __device__ void unaligned() const {
#pragma unroll 1
    for (int eighth = 0; eighth < 4; ++eighth) {
      uint4 values{};
#pragma unroll 1
      for (int i = 8 * eighth; i < 8 * eighth + 8 && i < present_; ++i) {
        const float value = a_.element(row_, col_ + i) * a_.scale(row_, col_ + i) * (1 / shortfall(a_.kind));
        const std::uint32_t bits = form_.fp16 ? Float16::narrow(value) : BFloat16::narrow(value);
        values = {__funnelshift_r(values.x, values.y, 16), __funnelshift_r(values.y, values.z, 16),
                  __funnelshift_r(values.z, values.w, 16), __funnelshift_r(values.w, bits, 16)};
      }
      write_values(eighth, reorder(values));
    }
  }

  template <class Decoder>
  __device__ void decode(const Decoder& decoder) const {
    constexpr int kBits = Decoder::kBits;
    // Nothing that is loaded is used before the last load, or they would wait for one another.
    const std::uint32_t first = scales_ != nullptr ? scales_[0] : Decoder::kBlank;
    const std::uint32_t second = Decoder::kScaleBytes == 2 && present_ > Nvfp4::kBlock ? scales_[1] : 0U;
    const auto run = load_run<kBits, std::conditional_t<kBits == 8, uint4, uint2>>(codes_, present_);
    const auto scale = token_scale<Decoder>(first | ptx::opaque(second) << 8);
#pragma unroll
    for (int eighth = 0; eighth < 4; ++eighth) write(to_, eighth, decoder.decode(run, scale, eighth));
  }

  __device__ void write_values(int eighth, uint4 values) const {
    if (!form_.splits) return write(to_, eighth, values);
    write(to_, eighth, bf16_part(values, 0));
    write(to_ + std::int64_t{source_.octets} * kOctetBytes, eighth, bf16_part(values, 1));
  }

  __device__ void write(std::byte* to, int eighth, uint4 pairs) const {
    if (form_.row_major) {
      reinterpret_cast<uint4*>(to)[eighth] = reorder(pairs);
      return;
    }
    const auto words = bits_as<std::array<std::uint32_t, 4>>(pairs);
#pragma unroll
    for (int i = 0; i < 4; ++i) reinterpret_cast<std::uint32_t*>(to)[(eighth * 4 + i) * 32] = words[i];
  }

  const Form& form_;
  const Source& source_;
  const Matrix& a_;
  int row_;
  int col_;
  int present_;
  const std::uint8_t* codes_;
  const std::uint8_t* scales_;
  std::byte* to_;
};

/// Makes the flag of the i-th row of an octet. BF16 holds NaN, so rows of padding stay on the fast path.
__device__ void inspect(const Source& source, const Matrix& a, int lane_row, unsigned octet, unsigned i) {
  const int row = __shfl_sync(~0U, lane_row, static_cast<int>(4 * i));
  const bool fits = row < 0 || row_fits_bf16(a, row, true);
  const std::int64_t values = std::int64_t{source.stages} * source.octets * kOctetBytes;
  if (threadIdx.x % 32 == 0) source.to[values + octet * kOctet + i] = std::byte{!fits};
}

/// The lane's row of an octet, among the first `rows`.
__device__ int lane_row(unsigned octet, int rows) {
  const auto row = static_cast<int>(octet * kOctet + threadIdx.x % 32 / 4);
  return row < rows ? row : -1;
}

__device__ unsigned own_task() { return blockIdx.x * kWarps + __shfl_sync(~0U, threadIdx.x / 32, 0); }

__global__ __maxnreg__(kRegisters) void expand_tokens(const __grid_constant__ Params params) {
  unsigned task = own_task();
  if (task >= params.first_tasks.back()) return;
  static_assert((plan::kMaxGroups & (plan::kMaxGroups - 1)) == 0, "for the bisection");
  unsigned group = 0;
#pragma unroll
  for (int step = plan::kMaxGroups / 2; step > 0; step /= 2)
    group += task >= params.first_tasks[group + step] ? step : 0;

  const Source& source = params.sources[group];
  task -= params.first_tasks[group];
  const unsigned octet = source.by_tasks.divide(task);
  const unsigned stage = task - octet * source.tasks();
  const int row = lane_row(octet, source.a.rows);
  const auto wait = [] {
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();  // no sooner, since the product reads its weights without waiting
  };
  if (stage < source.stages) return Expander(params.form, source, source.a, row, octet, stage).run(wait);
  wait();
  inspect(source, source.a, row, octet, stage - source.stages);
}

__global__ __maxnreg__(kRegisters) void expand_routed_tokens(const __grid_constant__ RoutedParams params) {
  const Source& source = params.source;
  const Experts& experts = params.experts;
  const unsigned task = own_task();
  const unsigned covered = source.by_tasks.divide(task);
  const unsigned stage = task - covered * source.tasks();
  const auto expert = static_cast<int>(experts.masked ? covered / params.covered_octets : 0);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (expert >= experts.count) return;
  if (experts.sources != nullptr) ptx::prefetch_near(experts.sources + covered * kOctet);
  const Rows last = experts.rows_of(experts.masked ? expert : experts.count - 1, source.a.rows);
  const int rows = last.first + last.count;
  const unsigned step = params.covered_octets;
#pragma unroll 1
  for (unsigned octet = covered - expert * step; static_cast<int>(octet * kOctet) < rows; octet += step) {
    int row = lane_row(octet, rows);
    if (row >= 0) row = experts.source_of(row);
    // Opaque, or all that follows from these would be held throughout the loop.
    const unsigned own = ptx::opaque(expert);
    const Matrix a = part_of(source.a, experts.a, static_cast<int>(own));
    const unsigned place = own * params.octets_apart + octet;
    if (const unsigned part = ptx::opaque(stage); part < source.stages) {
      Expander(params.form, source, a, row, place, part).run([] {});
    } else {
      inspect(source, a, row, place, part - source.stages);
    }
  }
}

Form form_of(const plan::Route& route) {
  const bool wide = route.kernel == plan::Kernel::wide;
  return {plan::uses_fp16(route.scheme) || route.splits, route.splits && wide, !wide};
}

bool is_aligned(const Matrix& a) { return rows_aligned(a.codes, a.code_stride, a.bits < 8 ? 8 : 16); }

Source source_of(const Matrix& a, int rows, std::byte* to) {
  Source source{
      a,  to,           ceil_div<std::uint32_t>(rows, kOctet), static_cast<std::uint32_t>(plan::stage_count(a.cols)),
      {}, is_aligned(a)};
  source.by_tasks = Divisor::of(source.tasks());
  return source;
}

/// Nearly each task writes 2 KB of a workspace that exists, so 31 bits count them.
template <class Arguments>
void launch(void (*kernel)(Arguments), KernelArgument argument, std::uint32_t tasks, cudaStream_t stream) {
  launch_dependent(reinterpret_cast<const void*>(kernel), {ceil_div(tasks, kWarps), 32 * kWarps, 0}, argument, stream);
}

}  // namespace

cudaError_t configure_expansion() {
  // Kernels share a multiprocessor only if they agree on how its memory is split between L1 and shared memory.
  constexpr cudaFuncAttribute kSplit = cudaFuncAttributePreferredSharedMemoryCarveout;
  cudaFuncSetAttribute(expand_tokens, kSplit, cudaSharedmemCarveoutMaxShared);
  cudaFuncSetAttribute(expand_routed_tokens, kSplit, cudaSharedmemCarveoutMaxShared);
  return cudaGetLastError();
}

void expand(std::span<const Product> products, const plan::Route& route, std::byte* to, cudaStream_t stream) {
  plan::for_each_share(products, [&](std::span<const Product> launched) {
    Params params;
    params.form = form_of(route);
    params.first_tasks[0] = 0;
    for (std::size_t g = 0; g < plan::kMaxGroups; ++g) {
      params.first_tasks[g + 1] = params.first_tasks[g];
      if (g >= launched.size()) continue;
      const Matrix& a = launched[g].a;
      const Source& source = params.sources[g] = source_of(a, a.rows, to);
      params.first_tasks[g + 1] += source.tasks() * source.octets;
      to += plan::expanded_bytes(a, route);
    }
    launch(expand_tokens, {params, params.sources.data() + launched.size()}, params.first_tasks.back(), stream);
  });
}

void expand(const plan::RoutedPlan& plan, std::byte* to, cudaStream_t stream) {
  const Product& product = plan.routed.product;
  const Experts& experts = plan.routed.experts;
  if (!experts.masked && experts.sources == nullptr) return expand({&product, 1}, plan.route, to, stream);
  RoutedParams params{form_of(plan.route), source_of(product.a, plan.expansion().rows, to), experts,
                      static_cast<std::uint32_t>(plan.expanded_rows_apart() / kOctet),
                      ceil_div<std::uint32_t>(experts.masked ? plan.expected_rows : product.a.rows, kOctet)};
  params.source.aligned &= is_aligned(part_of(product.a, experts.a, 1));
  launch(expand_routed_tokens, KernelArgument(params),
         params.source.tasks() * params.covered_octets * (experts.masked ? experts.count : 1), stream);
}

}  // namespace blockscale::cuda
