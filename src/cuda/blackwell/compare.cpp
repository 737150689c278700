#include "cuda/blackwell/compare.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <random>
#include <thread>
#include <vector>

#include "cuda/common/runtime.hpp"
#include "cuda/cuda.hpp"
#include "plan/refuse.hpp"

namespace blockscale::cuda::blackwell {
namespace {

/// On so few multiprocessors, each block has several tiles, and goes round its ring more than once.
constexpr int kBlocks = 2;

struct Case {
  Format a;
  Format b;
  CodeLayout b_codes = CodeLayout::packed;
  int k = 640;
  int m = 137;
  int n = 300;
};

/// Each instruction, each type of element on either side, a K that ends within an atom, and a K that is cut.
constexpr std::array<Case, 9> kCases{{{Format::nvfp4, Format::nvfp4, CodeLayout::packed, 672},
                                      {Format::nvfp4, Format::nvfp4, CodeLayout::prepared, 2048, 5, 100},
                                      {Format::mxfp4, Format::mxfp4, CodeLayout::packed, 672, 170},
                                      {Format::mxfp8, Format::mxfp8, CodeLayout::packed, 672},
                                      {Format::mxfp8, Format::mxfp4, CodeLayout::prepared},
                                      {Format::mxfp4, Format::mxfp6_e2m3},
                                      {Format::mxfp6_e2m3, Format::mxfp6_e3m2, CodeLayout::prepared},
                                      {Format::mxfp6_e3m2, Format::fp8},
                                      {Format::fp8_block, Format::fp8_block}}};

/// A stream, and memory that is freed in its order.
class Bench {
 public:
  Bench() {
    cudaThreadExchangeStreamCaptureMode(&mode_);
    status_ = cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking);
  }

  ~Bench() {
    for (void* buffer : buffers_) cudaFreeAsync(buffer, stream_);
    cudaStreamDestroy(stream_);
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }

  Bench(const Bench&) = delete;
  Bench& operator=(const Bench&) = delete;

  template <class T>
  T* upload(const std::vector<T>& items) {
    check(status_, "making a stream");
    const std::size_t bytes = items.size() * sizeof(T);
    check(cudaMallocAsync(&buffers_.emplace_back(), bytes, stream_), "allocating memory");
    check(cudaMemcpyAsync(buffers_.back(), items.data(), bytes, cudaMemcpyHostToDevice, stream_), "copying");
    return static_cast<T*>(buffers_.back());
  }

  std::vector<float> multiply(const QuantizedView& a, const QuantizedView& b, Backend backend, int device) {
    const Shape shape{a.shape.rows, b.shape.rows};
    std::vector<float> result(shape.rows * shape.cols, NAN);
    float* const out = upload(result);
    plan::Hardware few = hardware(device);
    few.multiprocessors = kBlocks;
    const Product product = product_of({a, b, dense_output(out, DType::float32, shape)}, 0);
    const plan::Passes passes = plan::plan_passes({product}, backend, few, {});
    const std::vector<std::byte> workspace(passes.workspace_bytes + 1);
    run_passes(passes, {device, stream_, {upload(workspace), workspace.size()}}, few, {});
    wait();
    check(cudaMemcpyAsync(result.data(), out, result.size() * sizeof(float), cudaMemcpyDeviceToHost, stream_),
          "copying");
    wait();
    return result;
  }

 private:
  /// A kernel that hangs cannot be stopped, but the user can be told of it.
  void wait() const {
    using namespace std::chrono_literals;
    const auto deadline = std::chrono::steady_clock::now() + 30s;
    while (cudaStreamQuery(stream_) == cudaErrorNotReady) {
      cudaGetLastError();  // or a later launch would report it
      if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("a small product took over 30 seconds");
      std::this_thread::sleep_for(20us);
    }
    check(cudaStreamSynchronize(stream_), "running a small product");
  }

  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  cudaStream_t stream_ = nullptr;
  cudaError_t status_;
  std::vector<void*> buffers_;
};

/// Its scales differ by row and block, and no code is NaN.
QuantizedView random_operand(Format format, const Shape& shape, const Storage& storage, ScaleLayout layout,
                             std::minstd_rand& random, Bench& bench) {
  const FormatSizes sizes = sizes_of(format);
  if (sizes.scale_bytes != 1) layout = ScaleLayout::plain;
  std::vector<std::uint8_t> codes(code_bytes(format, shape, storage));
  std::ranges::generate(codes, [&] { return random() >> 8 & (sizes.bits == 8 ? 0xBF : 0xFF); });
  // The bytes of FP32 scales also make numbers near 1.
  const unsigned least = format == Format::nvfp4 ? 0x34 : format == Format::fp8_block ? 0x3E : 0x7C;
  std::vector<std::uint8_t> scales(scale_bytes(format, layout, shape));
  std::ranges::generate(scales, [&] { return least + (random() >> 8) % 4; });
  return quantized_view(format, shape, {bench.upload(codes), codes.size()},
                        {scales.empty() ? nullptr : bench.upload(scales), scales.size()}, layout, {}, storage);
}

/// Sums in another order are far nearer than this, and those with one wrong scale or code far further.
bool agree(const std::vector<float>& got, const std::vector<float>& expected) {
  const float largest = std::fabs(std::ranges::max(expected, {}, [](float x) { return std::fabs(x); }));
  return std::ranges::equal(got, expected, [&](float x, float y) { return std::fabs(x - y) <= largest / 1024; });
}

}  // namespace

std::string compare_with_sm80(Backend native, int device) {
  const DeviceScope scope(device);
  Bench bench;
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  std::string differing;
  for (const auto& [a_format, b_format, b_codes, k, m, n] : kCases) {
    const QuantizedView a = random_operand(a_format, {m, k}, {}, ScaleLayout::plain, random, bench);
    const QuantizedView b = random_operand(b_format, {n, k}, {b_codes}, ScaleLayout::interleaved, random, bench);
    if (agree(bench.multiply(a, b, native, device), bench.multiply(a, b, Backend::sm80, device))) continue;
    differing +=
        concat(differing.empty() ? "wrong results for " : ", ", name(a_format), " by ", name(b_format), " at K = ", k);
  }
  return differing;
}

}  // namespace blockscale::cuda::blackwell
