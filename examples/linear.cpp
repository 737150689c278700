// A linear layer on the CPU: weights in MXFP4, activations as they are, and a bias.
#include <blockscale/blockscale.hpp>
#include <cstdio>
#include <vector>

namespace bs = blockscale;

int main() try {
  constexpr std::int64_t kTokens = 3;
  constexpr bs::Shape kWeights{.rows = 100, .cols = 96};
  constexpr bs::Format kFormat = bs::Format::mxfp4;

  // As a checkpoint holds them: every code is 1.5, and every scale is 2.
  const std::vector<std::uint8_t> codes(bs::code_bytes(kFormat, kWeights), 0x33);
  const std::vector<std::uint8_t> scales(bs::scale_bytes(kFormat, bs::ScaleLayout::plain, kWeights), 128);
  const std::vector<float> bias(kWeights.rows, 1.0F);

  const std::vector<float> x(kTokens * kWeights.cols, 0.25F);
  std::vector<float> y(kTokens * kWeights.rows);
  bs::gemm({.b = bs::quantized_view(kFormat, kWeights, codes, scales),
            .out = bs::dense_output(y.data(), bs::DType::float32, {kTokens, kWeights.rows}),
            .dense_a = bs::dense_view(x.data(), bs::DType::float32, {kTokens, kWeights.cols}),
            .bias = {bias.data()}});

  std::printf("96 * 0.25 * 1.5 * 2 + 1 = %g\n", y.back());
  return y.back() == 73 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
