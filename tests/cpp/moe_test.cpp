// Mixtures of experts from C++: workspaces, and what only such a caller can get wrong.
#include <gtest/gtest.h>

#include <vector>

#include "blockscale/blockscale.hpp"

namespace blockscale {
namespace {

/// Three experts whose weights are all ones, with global scales of 1, 2 and 3.
class Mixture : public testing::Test {
 public:
  static constexpr int kExperts = 3;
  static constexpr int kTokens = 4;
  static constexpr int kSize = 32;

  std::vector<std::uint8_t> codes = std::vector<std::uint8_t>(kExperts * 2 * kSize * kSize, 0x38);
  std::vector<float> scales{1, 2, 3};
  std::vector<float> x = std::vector<float>(kTokens * kSize, 1.0F);
  std::vector<float> y = std::vector<float>(kTokens * kSize, -1.0F);
  std::vector<std::int32_t> offsets{1, 1, 3};
  std::vector<std::int32_t> ids{0, 2, 1, -1, 3, 3, 2, 2};
  std::vector<float> weights = std::vector<float>(ids.size(), 0.5F);

  DenseView tokens = dense_view(x.data(), DType::float32, {kTokens, kSize});
  DenseOutput out = dense_output(y.data(), DType::float32, {kTokens, kSize});
  Group product{.b = ones(kSize), .out = out, .dense_a = tokens};
  MoeLayer layer{tokens,
                 ones(2 * kSize),
                 ones(kSize),
                 {ids.data(), false, 2},
                 dense_view(weights.data(), DType::float32, {kTokens, 2}),
                 out};

  [[nodiscard]] QuantizedView ones(int rows) const {
    return quantized_view(Format::fp8, {rows, kSize, kExperts}, std::span(codes).first(kExperts * rows * kSize), {},
                          ScaleLayout::plain, {.array = {scales.data(), 0, 1}});
  }

  [[nodiscard]] std::vector<float> last_column() const {
    return {y[kSize - 1], y[2 * kSize - 1], y[3 * kSize - 1], y[4 * kSize - 1]};
  }

  /// Lends the call a workspace of junk at an odd address, and checks that the bytes around it stay as they were.
  template <class Call>
  static void with_workspace(std::size_t bytes, Call call) {
    constexpr std::byte kJunk{0xFF};
    std::vector<std::byte> memory(bytes + 2, kJunk);
    call(Context{.workspace = std::span(memory).subspan(1, bytes)});
    EXPECT_EQ(memory.front(), kJunk);
    EXPECT_EQ(memory.back(), kJunk);
  }

  template <class Call>
  void expect_refusal(Call call, const std::string& start) {
    try {
      call();
      ADD_FAILURE() << "no refusal: " << start;
    } catch (const InvalidArgument& error) {
      EXPECT_EQ(std::string(error.what()).substr(0, start.size()), start);
    }
    EXPECT_EQ(y, std::vector<float>(y.size(), -1.0F));
  }
};

TEST_F(Mixture, OffsetsIgnoreTheBatchStridesOfRows) {
  const Routing routing{.offsets = offsets.data()};
  product.row_scale = {weights.data(), DType::float32, 1, 1000};
  EXPECT_EQ(moe_gemm_workspace(product, routing), 0);
  moe_gemm(product, routing);
  EXPECT_EQ(last_column(), (std::vector<float>{16, 48, 48, -1}));
}

TEST_F(Mixture, QuantizesIntoAWorkspace) {
  const Routing routing{.offsets = offsets.data()};
  product.quantize_a = Quantization{Format::mxfp8};
  expect_refusal([&] { moe_gemm(product, routing); }, "workspace has 0 bytes");
  with_workspace(moe_gemm_workspace(product, routing),
                 [&](const Context& context) { moe_gemm(product, routing, context); });
  EXPECT_EQ(last_column(), (std::vector<float>{32, 96, 96, -1}));
}

TEST_F(Mixture, RefusesBadRoutings) {
  expect_refusal([&] { moe_gemm(product, {}); }, "neither offsets nor counts is given");
  expect_refusal([&] { moe_gemm(product, {offsets.data(), offsets.data()}); }, "offsets and counts are both given");
}

TEST_F(Mixture, RefusesResultsSideBySide) {
  std::vector<std::uint8_t> result(kExperts * kSize);
  std::vector<std::uint8_t> result_scales(kExperts);
  product.dense_a = dense_view(x.data(), DType::float32, {1, kSize, kExperts});
  product.out = {};
  product.quantized_out = {
      quantized_output(Format::mxfp8, {1, kExperts * kSize}, result, result_scales, ScaleLayout::plain, {})};
  expect_refusal([&] { moe_gemm(product, {.counts = offsets.data()}); }, "out has shape (1, 96); expected (3, 1, 32)");
}

TEST_F(Mixture, ComputesALayer) {
  with_workspace(moe_workspace(layer), [&](const Context& context) { moe(layer, context); });
  // With a global scale of s, gate and up are 32 * s, the sigmoid is 1, and the result is (32 * s)^3.
  constexpr float kHalf = 0.5F * kSize * kSize * kSize;
  EXPECT_EQ(last_column(), (std::vector<float>{(1 + 27) * kHalf, 8 * kHalf, 0, 2 * 27 * kHalf}));
}

TEST_F(Mixture, RefusesBadLayers) {
  const auto expect_spoiled = [&](auto spoil, const std::string& start) {
    MoeLayer spoiled = layer;
    spoil(spoiled);
    expect_refusal([&] { moe(spoiled, {}); }, start);
  };
  expect_spoiled([](MoeLayer&) {}, "workspace has 0 bytes");
  expect_spoiled([](MoeLayer& l) { l.topk_ids.data = nullptr; }, "topk_ids is null");
  expect_spoiled([](MoeLayer& l) { l.topk_ids = {l.topk_ids.data}; }, "topk_ids has a stride of 1 between tokens");
  expect_spoiled([](MoeLayer& l) { l.activation = static_cast<Activation>(l.x.shape.rows); }, "activation is 4");
  expect_spoiled([](MoeLayer& l) { l.x.shape.batches = 2; }, "x has shape (2, 4, 32); expected (4, 32)");
  expect_spoiled([](MoeLayer& l) { l.topk_ids.stride = l.topk_weights.shape.cols = 1 << 29; },
                 "topk_ids has 2147483648 items");
}

}  // namespace
}  // namespace blockscale
