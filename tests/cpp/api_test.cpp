// What only a C++ caller can get wrong. The Python suite checks the numbers, on every back end.
#include <gtest/gtest.h>

#include <vector>

#include "blockscale/blockscale.hpp"

namespace blockscale {
namespace {

class Api : public testing::Test {
 public:
  static constexpr Shape kShape{4, 32};

  std::vector<std::uint8_t> codes = std::vector<std::uint8_t>(64, 0x22);  // ones
  std::vector<std::uint8_t> scales = std::vector<std::uint8_t>(8, 0x38);
  std::vector<float> c = std::vector<float>(16, -1.0F);
  QuantizedView ones = quantized_view(Format::nvfp4, kShape, codes, scales);
  Group group{ones, ones, dense_output(c.data(), DType::float32, {4, 4})};

  template <class Call>
  void expect_refusal(Call call, const std::string& start) {
    try {
      call();
      ADD_FAILURE() << "no refusal: " << start;
    } catch (const InvalidArgument& error) {
      EXPECT_EQ(std::string(error.what()).substr(0, start.size()), start);
    }
    EXPECT_EQ(c, std::vector<float>(16, -1.0F));
  }

  /// Spoils the second of two groups.
  template <class Spoil>
  void expect_group_refusal(Spoil spoil, const std::string& start) {
    std::vector<Group> groups{group, group};
    groups[1].out.data = &c[1];
    spoil(groups[1]);
    expect_refusal([&] { grouped_gemm(groups); }, start);
  }
};

TEST_F(Api, Multiplies) {
  group.alpha.value = 2;
  grouped_gemm({&group, 1});
  EXPECT_EQ(c, std::vector<float>(16, 64.0F));
}

TEST_F(Api, RefusesBadGroupsBeforeWriting) {
  expect_group_refusal([](Group& g) { g.a.codes.data = nullptr; }, "a[1].codes is null");
  expect_group_refusal([](Group& g) { g.b.shape.rows = -1; }, "b[1] has shape (-1, 32); expected each size");
  expect_group_refusal([](Group& g) { g.a.shape = {1 << 30, 1 << 30}; },
                       "a[1] has shape (1073741824, 1073741824); expected at most");
  expect_group_refusal([](Group& g) { g.out.row_stride = 3; }, "out[1] has a stride of 3, so its rows overlap");
  expect_group_refusal([](Group& g) { g.out.data = static_cast<char*>(g.out.data) + 1; }, "out[1] is at 0x");
  expect_group_refusal([&](Group& g) { g.alpha.array = {c.data(), 1}; }, "alpha[1] has a row stride of 1");
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
  expect_group_refusal([](Group& g) { g.a.format = static_cast<Format>(99); }, "a[1].format is 99");
}

TEST_F(Api, RefusesBuffersOfTheWrongSize) {
  expect_refusal([&] { quantized_view(Format::nvfp4, kShape, codes, scales, ScaleLayout::interleaved); },
                 "scales has 8 bytes; expected 512 for shape (4, 32)");
  expect_refusal([&] { quantized_view(Format::nvfp4, {5, 32}, codes, scales); }, "codes has 64 bytes; expected 80");
}

TEST_F(Api, QuantizeTakesAWorkspaceOfJunkAndRefusesAShortOne) {
  const std::vector<float> values(128, 2688.0F);
  const DenseView x = dense_view(values.data(), DType::float32, kShape);
  float global_scale = 0;
  const auto out = quantized_output(Format::nvfp4, kShape, codes, scales, ScaleLayout::plain, {&global_scale});
  std::vector<std::byte> workspace(16, std::byte{0x7F});
  expect_refusal([&] { quantize(x, out); }, "workspace has 0 bytes; expected at least 4");
  expect_refusal([&] { quantize(x, out, {.workspace = workspace}, {.global_scale = GlobalScaleMode::row}); },
                 "out.global_scale has a row stride of 0");
  expect_refusal([&] { quantize(x, out, {.workspace = workspace}, {.given = {2.0F}}); }, "options.given is set");
  quantize(x, out, {.workspace = workspace});
  EXPECT_EQ(global_scale, 1.0F);
  EXPECT_EQ(scales, std::vector<std::uint8_t>(8, 0x7E));
}

TEST_F(Api, QuantizingNoRowsReadsNoScaleOfARow) {
  const auto quantize_empty = [&](const Shape& shape, const QuantizeOptions& options) {
    const auto out = quantized_output(Format::nvfp4, shape, {}, {}, ScaleLayout::plain, {c.data()});
    quantize(dense_view(nullptr, DType::float32, shape), out, {}, options);
  };
  const float not_a_scale = 7;
  quantize_empty({0, 32}, {.global_scale = GlobalScaleMode::row});
  quantize_empty({0, 32}, {.global_scale = GlobalScaleMode::given, .given = {.array = {&not_a_scale, 1, 0}}});
  quantize_empty({4, 32, 0}, {.global_scale = GlobalScaleMode::given, .given = {.array = {&not_a_scale, 0, 1}}});
  EXPECT_EQ(c, std::vector<float>(16, -1.0F));
}

}  // namespace
}  // namespace blockscale
