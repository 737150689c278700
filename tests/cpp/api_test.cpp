// What only a C++ caller can get wrong. The Python suite checks the numbers, on every back end.
#include <gtest/gtest.h>

#include <vector>

#include "api/batches.hpp"
#include "blockscale/blockscale.hpp"
#include "plan/validate.hpp"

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

  /// Spoils a single product, and checks it for a device that need not be present.
  template <class Spoil>
  void expect_product_refusal(Spoil spoil, const std::string& start, int device = kCpu) {
    Group product = group;
    spoil(product);
    expect_refusal([&] { device == kCpu ? gemm(product) : plan::validate_product(product, device); }, start);
  }
};

TEST_F(Api, Multiplies) {
  group.alpha.value = 2;
  grouped_gemm({&group, 1});
  EXPECT_EQ(c, std::vector<float>(16, 64.0F));
}

TEST_F(Api, MultipliesValuesWithABiasAndARowScale) {
  const std::vector<std::uint16_t> twos(64, 0x4000);  // BF16
  const std::vector<float> bias{1, 2, 3, 4};
  const std::vector<std::uint16_t> row_scale{0x3C00, 0xBC00};  // FP16: 1 and -1
  const Group product{.b = ones,
                      .out = dense_output(c.data(), DType::float32, {2, 4}),
                      .dense_a = dense_view(twos.data(), DType::bfloat16, {2, 32}),
                      .bias = {bias.data()},
                      .row_scale = {row_scale.data(), DType::float16}};
  EXPECT_EQ(gemm_workspace(product), 0U);
  EXPECT_TRUE(explain_gemm(product, {}, {.backend = Backend::reference}).starts_with("reference: "));
  gemm(product);
  c.resize(9);
  EXPECT_EQ(c, (std::vector<float>{65, 66, 67, 68, -65, -66, -67, -68, -1}));
}

TEST_F(Api, OneWeightServesEveryBatchWhateverItsBatchStride) {
  const std::vector<float> alphas{1, 2};
  group.a = quantized_view(Format::nvfp4, {2, 32, 2}, codes, scales);
  group.out = dense_output(c.data(), DType::float32, {2, 4, 2});
  group.alpha.array = {alphas.data(), 0, 1};
  gemm(group);
  EXPECT_EQ(c[7], 32);
  EXPECT_EQ(c[8], 64);
}

TEST_F(Api, BatchesThatShareTheirColumnsBecomeOneProduct) {
  group.a = quantized_view(Format::nvfp4, {2, 32, 2}, codes, scales);
  group.out = dense_output(c.data(), DType::float32, {2, 4, 2});
  const auto first_rows = [&](auto change) {
    Group changed = group;
    change(changed);
    return single_products({&changed, 1}).front().a.rows;
  };
  EXPECT_EQ(first_rows([](Group&) {}), 4);
  EXPECT_EQ(first_rows([&](Group& g) { g.row_scale = {c.data(), DType::float32, 1, 2}; }), 4);
  EXPECT_EQ(first_rows([&](Group& g) { g.row_scale = {c.data()}; }), 2);
  EXPECT_EQ(first_rows([&](Group& g) { g.bias = {c.data(), DType::float32, 1, 4}; }), 2);
  EXPECT_EQ(first_rows([&](Group& g) { g.a.global_scale.array = {c.data(), 0, 1}; }), 2);
  EXPECT_EQ(first_rows([](Group& g) { g.a.scales.batch_stride = 0; }), 2);
}

TEST_F(Api, RefusesBadTermsAndValues) {
  const DenseView values = dense_view(c.data(), DType::float32, kShape);
  const auto use_values = [&](Group& g) { g = {.b = g.b, .out = g.out, .dense_a = values}; };
  expect_product_refusal([&](Group& g) { g.dense_a = values; }, "a is set, and so is dense_a");
  expect_product_refusal([&](Group& g) { g = {.b = g.b, .out = g.out, .dense_a = DenseView{.shape = kShape}}; },
                         "a is null");
  expect_product_refusal(use_values, "a is float32 on cuda:0; expected bfloat16, float16", 0);
  expect_product_refusal([&](Group& g) { g.bias = {&codes[2]}; }, "bias is at 0x");
  expect_product_refusal([&](Group& g) { g.row_scale = {&codes[1], DType::float16}; }, "row_scale is at 0x");
  expect_refusal([&] { gemm(group, {}, {.expected_m = -1}); }, "expected_m is -1");
}

TEST_F(Api, RefusesBadFp8Scales) {
  const auto blocks = [&](const Strided<const std::uint8_t>& rows, int block_rows = 1) {
    return [=](Group& g) { g.b = {Format::fp8_block, kShape, g.b.codes, rows, {}, {}, {.block_rows = block_rows}}; };
  };
  expect_product_refusal([](Group& g) { g.b.format = Format::fp8; }, "b.scales is set; expected null");
  expect_product_refusal(blocks({&codes[2], 4}), "b.scales is at 0x");
  expect_product_refusal(blocks({codes.data(), 1}), "b.scales has strides of 1 and 0 bytes; expected multiples of 4");
  expect_product_refusal(blocks({codes.data(), 4}, 64), "b.storage.block_rows is 64; expected 1 or 128");
}

TEST_F(Api, RefusesPreparedCodesWhereTheyCannotBeRead) {
  group.b.storage.codes = CodeLayout::prepared;
  expect_product_refusal([](Group&) {}, "b is prepared for a GPU");
  expect_product_refusal([](Group& g) { g.a = g.b; }, "a is prepared", 0);
  expect_product_refusal([](Group& g) { g.b.codes.data += 8; }, "b.codes is at 0x", 0);
  expect_product_refusal(
      [](Group& g) {
        g.b.shape.batches = 2;
        g.b.codes.batch_stride = 8200;
      },
      "b.codes has a batch stride of 8200; expected a multiple of 16", 0);
  expect_product_refusal([](Group&) {}, "b.scale_layout is 'plain'; expected 'interleaved'", 0);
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
