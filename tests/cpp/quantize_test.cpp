// What only C++ and C can ask of the quantizers, the conversions and prepare.
#include <gtest/gtest.h>

#include <numeric>
#include <vector>

#include "blockscale/blockscale.h"
#include "blockscale/blockscale.hpp"
#include "cpu/cpu.hpp"
#include "plan/prepared.hpp"

namespace blockscale {
namespace {

constexpr Shape kShape{130, 160, 2};
constexpr std::size_t kElements = kShape.rows * kShape.cols * kShape.batches;
constexpr std::uint8_t kJunk = 0x7F;

struct Buffers {
  std::vector<std::uint8_t> codes;
  std::vector<std::uint8_t> scales;
  std::array<float, kShape.batches> global_scales{};
  QuantizedOutput out;

  explicit Buffers(Format format, bool has_global_scale = false)
      : codes(code_bytes(format, kShape) * kShape.batches, kJunk),
        scales(scale_bytes(format, ScaleLayout::plain, kShape) * kShape.batches, kJunk),
        out(quantized_output(format, kShape, codes, scales, ScaleLayout::plain,
                             {has_global_scale ? global_scales.data() : nullptr, 0, 1})) {}
};

class Quantize : public testing::Test {
 protected:
  Quantize() { std::iota(values.begin(), values.end(), -20'000.0F); }

  static std::vector<float> decode(const QuantizedView& q) {
    std::vector<float> decoded(kElements);
    dequantize(q, dense_output(decoded.data(), DType::float32, kShape));
    return decoded;
  }

  template <class Call>
  static void expect_refusal(Call call, std::string_view text) {
    try {
      call();
      ADD_FAILURE() << "not refused: " << text;
    } catch (const InvalidArgument& error) {
      EXPECT_NE(std::string_view(error.what()).find(text), std::string_view::npos) << error.what();
    }
  }

  std::vector<float> values = std::vector<float>(kElements);
  DenseView x = dense_view(values.data(), DType::float32, kShape);
  std::vector<std::byte> workspace = std::vector<std::byte>(64, std::byte{kJunk});
};

TEST_F(Quantize, MxHasAGlobalScaleOnlyIfItsOutputHasAPlaceForOne) {
  const Buffers by_default(Format::mxfp8);
  const Buffers by_name(Format::mxfp8);
  quantize(x, by_default.out);
  quantize(x, by_name.out, {}, {.rule = Rule::ceil});
  EXPECT_EQ(by_default.codes, by_name.codes);
  EXPECT_EQ(by_default.scales[0], 127 + 6);
  expect_refusal([&] { quantize(x, by_default.out, {}, {.global_scale = GlobalScaleMode::row}); },
                 "out.global_scale is null");

  const Buffers scaled(Format::mxfp8, true);
  quantize(x, scaled.out, {.workspace = workspace});
  EXPECT_EQ(scaled.global_scales[0], 1.0F / (448.0F * 448.0F / 20'000.0F));
}

TEST_F(Quantize, ConvertCopiesTheGlobalScaleAndTakesAWorkspaceOfJunk) {
  const Buffers blocks(Format::fp8_block);
  quantize(x, blocks.out, {}, {.rule = Rule::pow2});
  QuantizedView q = as_view(blocks.out);
  q.global_scale.value = 3;
  const Buffers mx(Format::mxfp8, true);
  expect_refusal([&] { convert(q, mx.out); }, "workspace has 0 bytes; expected at least 40");
  expect_refusal([&] { convert(q, Buffers(Format::mxfp8).out, {.workspace = workspace}); }, "out.global_scale is null");
  EXPECT_EQ(mx.codes, std::vector(kElements, kJunk));
  convert(q, mx.out, {.workspace = workspace});
  EXPECT_EQ(mx.codes, blocks.codes);
  EXPECT_EQ(decode(as_view(mx.out)), decode(q));
}

TEST_F(Quantize, OnlyPrepareWritesTiles) {
  Buffers buffers(Format::mxfp8);
  buffers.out.storage.codes = CodeLayout::prepared;
  expect_refusal([&] { quantize(x, buffers.out); }, "out.storage.codes is 'prepared'");
}

TEST_F(Quantize, AGpusPreparedLayoutIsAlignedPaddedWithZerosAndLossless) {
  for (int i = 0; !name(static_cast<Format>(i)).empty(); ++i) {
    const auto format = static_cast<Format>(i);
    SCOPED_TRACE(name(format));
    const Buffers source(format, format != Format::fp8_block);
    quantize(x, source.out, {.workspace = workspace});
    const QuantizedView q = as_view(source.out);

    const plan::PreparedLayout layout(q, 0);
    std::vector<std::byte> buffer(layout.bytes(), std::byte{kJunk});
    const QuantizedOutput out = layout.in(buffer);
    cpu::sweep(Rearrange{q, Destination(out)});
    cpu::sweep(CopyGlobalScale{q.global_scale, out});
    EXPECT_EQ(decode(as_view(out)), decode(q));

    const Matrix tiles = matrix_of(out, 1);
    EXPECT_EQ((tiles.codes - out.codes.data) % kPreparedAlignment, 0);
    EXPECT_EQ(tiles.interleaved, format < Format::fp8);
    for (const auto& [row, col] : {std::pair(130, 0), std::pair(0, 160), std::pair(255, 255)}) {
      EXPECT_EQ(tiles.element(row, col), 0.0F);
    }
    if (tiles.interleaved) {
      EXPECT_EQ((tiles.scales - out.codes.data) % kPreparedAlignment, 0);
      EXPECT_EQ(*tiles.scale_at(255, 191), 0);
    }
  }
}

TEST_F(Quantize, PrepareRefusesAShortOrMisalignedBuffer) {
  const Buffers source(Format::mxfp4);
  const QuantizedView q = as_view(source.out);
  std::vector<std::byte> buffer(prepared_bytes(q) + 1);
  expect_refusal([&] { prepare(q, std::span(buffer).subspan(4)); }, "buffer has 22101 bytes; expected at least 22104");
  expect_refusal([&] { prepare(q, std::span(buffer).subspan(1)); }, "expected an address that is a multiple of 4");
}

TEST_F(Quantize, TheCInterfaceConvertsAndPrepares) {
  const auto strided = [](const auto& rows) { return bs_strided{rows.data, rows.row_stride, rows.batch_stride}; };
  const bs_shape shape{kShape.rows, kShape.cols, kShape.batches};
  const auto in_c = [&](const QuantizedOutput& out) {
    return bs_quantized{static_cast<int>(out.format), BS_PLAIN, shape, strided(out.codes), strided(out.scales), {}, {}};
  };
  const Buffers blocks(Format::fp8_block);
  const Buffers mx(Format::mxfp8);
  const bs_quantized from = in_c(blocks.out);
  const bs_quantized to = in_c(mx.out);
  const bs_dense dense{BS_FLOAT32, shape, {values.data(), x.row_stride, x.batch_stride}};
  const bs_quantize_options options{BS_RULE_POW2, BS_SCALE_TENSOR, {}, nullptr, {}};
  ASSERT_EQ(bs_quantize(&dense, &from, nullptr, &options), BS_OK);

  bs_context context{BS_CPU, nullptr, workspace.data(), 0};
  ASSERT_EQ(bs_convert_workspace(&from, BS_MXFP8, &context.workspace_bytes), BS_OK);
  ASSERT_EQ(bs_convert(&from, &to, &context), BS_OK);

  std::size_t bytes = 0;
  ASSERT_EQ(bs_prepared_bytes(&to, nullptr, &bytes), BS_OK);
  std::vector<std::byte> buffer(bytes);
  bs_quantized prepared{};
  EXPECT_EQ(bs_prepare(&to, buffer.data(), bytes, nullptr, nullptr), BS_INVALID_ARGUMENT);
  ASSERT_EQ(bs_prepare(&to, buffer.data(), bytes, nullptr, &prepared), BS_OK);
  ASSERT_EQ(bs_dequantize(&prepared, &dense, nullptr), BS_OK);
  EXPECT_EQ(values, decode(as_view(blocks.out)));
}

}  // namespace
}  // namespace blockscale
