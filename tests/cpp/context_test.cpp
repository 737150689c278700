// Calls on a real GPU, as its context changes under them.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <thread>

#include "blockscale/blockscale.hpp"

namespace blockscale {
namespace {

constexpr int kN = 256;
constexpr int kK = 512;

class Contexts : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "this machine has no GPU";
  }

  /// The reset at the test's end frees it.
  template <class T>
  static T* filled(int byte, std::size_t count) {
    void* memory = nullptr;
    EXPECT_EQ(cudaMalloc(&memory, count * sizeof(T)), cudaSuccess);
    EXPECT_EQ(cudaMemset(memory, byte, count * sizeof(T)), cudaSuccess);
    return static_cast<T*>(memory);
  }

  void TearDown() override { cudaDeviceReset(); }

  /// Multiplies ones into a result of NaN, by way of `on`.
  template <class Runner>
  static void expect_product(int m, Runner on) {
    const auto ones = [](int rows) {
      return QuantizedView{Format::nvfp4,
                           {rows, kK},
                           {filled<std::uint8_t>(0x22, rows * kK / 2), kK / 2},
                           {filled<std::uint8_t>(0x38, rows * kK / 16), kK / 16}};
    };
    const Group product{ones(m), ones(kN), {filled<float>(0xFF, m * kN), DType::float32, {m, kN}, kN}};
    const std::size_t bytes = gemm_workspace(product, {0}) + 1;
    const Context context{0, nullptr, {filled<std::byte>(0xFF, bytes), bytes}};
    on([&] { gemm(product, context); });
    std::vector<float> got(m * kN);
    ASSERT_EQ(cudaMemcpy(got.data(), product.out.data, got.size() * sizeof(float), cudaMemcpyDeviceToHost),
              cudaSuccess);
    EXPECT_EQ(got, std::vector<float>(m * kN, kK));
  }
};

TEST_P(Contexts, AProductRunsAfterTheDeviceIsReset) {
  for (int resets = 0; resets < 3; ++resets) {
    expect_product(GetParam(), [](auto call) { call(); });
    ASSERT_EQ(cudaDeviceReset(), cudaSuccess);
  }
}

TEST_P(Contexts, AProductRunsTwiceInAThreadThatHasNone) {
  expect_product(GetParam(), [](auto call) {
    std::thread([&] {
      call();
      call();
    }).join();
  });
}

INSTANTIATE_TEST_SUITE_P(Rows, Contexts, testing::Values(1, 100));

}  // namespace
}  // namespace blockscale
