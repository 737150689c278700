// What the Python suite cannot reach of the fusions: a caller's own workspace, groups, and the CPU's gated tiles.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "api/batches.hpp"
#include "blockscale/blockscale.hpp"
#include "cpu/cpu.hpp"

namespace blockscale {
namespace {

/// Whole numbers that MXFP8 holds, so that sums are exact.
struct Operand {
  explicit Operand(const Shape& shape) : shape(shape) {
    std::minstd_rand random(shape.rows);
    for (float& value : values) value = static_cast<float>(random() % 7) - 3;
    quantize(dense(), output());
  }

  [[nodiscard]] DenseView dense() const { return dense_view(values.data(), DType::float32, shape); }
  QuantizedOutput output() { return quantized_output(Format::mxfp8, shape, codes, scales, ScaleLayout::plain, {}); }
  QuantizedView view() { return as_view(output()); }

  Shape shape;
  std::vector<float> values = std::vector<float>(shape.batches * shape.rows * shape.cols);
  std::vector<std::uint8_t> codes = std::vector<std::uint8_t>(values.size());
  std::vector<std::uint8_t> scales = std::vector<std::uint8_t>(values.size() / 32);
};

TEST(Fusion, GroupsAreStagedWithinAWorkspaceAtAnyAddress) {
  Operand a({5, 64});
  Operand b({32, 64});
  std::vector<float> expected(160);
  gemm({a.view(), b.view(), dense_output(expected.data(), DType::float32, {5, 32})});
  std::array results{std::vector<float>(160), std::vector<float>(160), std::vector<float>(160)};
  std::vector<Group> groups;
  groups.reserve(results.size());
  for (std::vector<float>& c : results) {
    groups.push_back({.b = b.view(), .out = dense_output(c.data(), DType::float32, {5, 32}), .dense_a = a.dense()});
  }
  groups[0].quantize_a = Quantization{Format::fp8, Rule::pow2, GlobalScaleMode::tensor};
  groups[2].quantize_a = Quantization{Format::mxfp6_e2m3};
  const std::size_t bytes = grouped_gemm_workspace(groups);
  for (const std::size_t start : {0, 1, 255}) {
    constexpr std::byte kJunk{0xFF};
    std::vector<std::byte> memory(bytes + 512, kJunk);
    const std::span workspace = std::span(memory).subspan(start, bytes);
    EXPECT_THROW(grouped_gemm(groups, {.workspace = workspace.subspan(1)}), InvalidArgument);
    grouped_gemm(groups, {.workspace = workspace});
    for (const std::vector<float>& c : results) EXPECT_EQ(c, expected);
    std::ranges::fill(workspace, kJunk);
    EXPECT_EQ(std::ranges::count(memory, kJunk), std::ssize(memory));
  }
}

TEST(Fusion, BatchesAreStackedUnlessTheyAreRotatedOrLieSideBySide) {
  const Operand a({4, 32, 2});
  Operand b({32, 32});
  Operand above({4, 32, 2});
  Operand beside({4, 64});
  Group group{.b = b.view(), .dense_a = a.dense(), .quantized_out = QuantizedResult{above.output()}};
  EXPECT_EQ(single_products({&group, 1}).size(), 1U);
  group.input.rope = InverseRope{.cache = a.dense(), .head_dim = 32};
  EXPECT_EQ(single_products({&group, 1}).size(), 2U);
  group.input = {};
  group.quantized_out = QuantizedResult{beside.output()};
  EXPECT_EQ(single_products({&group, 1}).back().epilogue.requantizer.first_col, 32);
}

TEST(Fusion, RefusesTwoOutputsAndAStrideWithoutSpans) {
  Operand a({32, 32});
  Group group{.b = a.view(), .dense_a = a.dense(), .quantized_out = QuantizedResult{a.output()}};
  EXPECT_EQ(gemm_workspace(group), 0U);
  group.input.span_stride = 16;
  EXPECT_THROW(gemm_workspace(group), InvalidArgument);
  group.input = {};
  group.out = dense_output(a.values.data(), DType::float32, a.shape);
  EXPECT_THROW(gemm_workspace(group), InvalidArgument);
}

/// Gate rows first or interleaved, in one tile or several, with half a run of each at the end.
TEST(Fusion, GatedTilesPairTheRightColumns) {
  for (const auto& [m, n, half] : {std::tuple(3, 48, 24), {3, 48, 0}, {40, 1072, 536}, {40, 1072, 0}}) {
    Operand a({m, 64});
    Operand b({n, 64});
    std::vector<float> plain(std::size_t{1} * m * n);
    const Group group{.a = a.view(),
                      .b = b.view(),
                      .out = dense_output(plain.data(), DType::float32, {m, n}),
                      .alpha = {0.125F},
                      .bias = {b.values.data()}};
    gemm(group);
    const Gate gate{half, 7, 1.702F, 1};
    std::vector<float> expected;
    for (int i = 0; i < m * n; i += 2) {
      const int column = i % n;
      const float* const row = &plain[i - column];
      expected.push_back(half == 0 ? gate(row[column], row[column + 1])
                                   : gate(row[column / 2], row[half + column / 2]));
    }
    for (const bool reference : {false, true}) {
      std::vector<float> gated(expected.size(), -1);
      Product product = product_of(group, 0);
      product.epilogue.out = gated.data();
      product.epilogue.stride = n / 2;
      product.epilogue.ending = Ending::gated;
      product.epilogue.gate = gate;
      reference ? cpu::reference_gemm({&product, 1}) : cpu::gemm({&product, 1}, {});
      EXPECT_EQ(gated, expected) << m << " by " << n << ", half " << half;
    }
  }
}

}  // namespace
}  // namespace blockscale
