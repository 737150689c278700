// Quantizes two pairs of matrices to NVFP4 on the CPU, and multiplies both pairs in one call.
// On a GPU the calls are the same, with device pointers and a Context that has a stream and a workspace.
#include <blockscale/blockscale.hpp>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

namespace bs = blockscale;

namespace {

/// Random values, and the buffers of their quantized form. The library only ever views memory.
class Matrix {
 public:
  Matrix(const bs::Shape& shape, std::mt19937& random)
      : values(shape.rows * shape.cols),
        codes_(bs::code_bytes(bs::Format::nvfp4, shape)),
        scales_(bs::scale_bytes(bs::Format::nvfp4, bs::ScaleLayout::plain, shape)),
        global_scale_(1) {
    std::normal_distribution<float> normal;
    for (float& value : values) value = normal(random);
    const auto out =
        bs::quantized_output(bs::Format::nvfp4, shape, codes_, scales_, bs::ScaleLayout::plain, {global_scale_.data()});
    std::vector<std::byte> workspace(bs::quantize_workspace(shape));
    bs::quantize(bs::dense_view(values.data(), bs::DType::float32, shape), out, {.workspace = workspace});
    quantized = bs::as_view(out);
  }

  std::vector<float> values;
  bs::QuantizedView quantized;

 private:
  std::vector<std::uint8_t> codes_;
  std::vector<std::uint8_t> scales_;
  std::vector<float> global_scale_;
};

/// How far c is from the product of the unquantized values, as a share of that product's norm.
double quantization_error(const std::vector<float>& c, const Matrix& a, const Matrix& b) {
  const std::int64_t n = b.quantized.shape.rows;
  const std::int64_t k = b.quantized.shape.cols;
  double error = 0;
  double norm = 0;
  for (std::int64_t i = 0; i < std::ssize(c); ++i) {
    double exact = 0;
    for (std::int64_t j = 0; j < k; ++j) exact += a.values[i / n * k + j] * b.values[i % n * k + j];
    error += (c[i] - exact) * (c[i] - exact);
    norm += exact * exact;
  }
  return std::sqrt(error / norm);
}

}  // namespace

int main() try {
  std::mt19937 random(std::random_device{}());
  const Matrix a0({40, 256}, random);
  const Matrix b0({128, 256}, random);
  const Matrix a1({7, 80}, random);
  const Matrix b1({99, 80}, random);
  std::vector<float> c0(std::size_t{40} * 128);
  std::vector<float> c1(std::size_t{7} * 99);

  const std::vector<bs::Group> groups{
      {a0.quantized, b0.quantized, bs::dense_output(c0.data(), bs::DType::float32, {40, 128})},
      {a1.quantized, b1.quantized, bs::dense_output(c1.data(), bs::DType::float32, {7, 99})},
  };
  bs::grouped_gemm(groups);

  const double error = std::max(quantization_error(c0, a0, b0), quantization_error(c1, a1, b1));
  std::printf("%sWith 4 bits a value, the products are within %.0f%% of the unquantized ones.\n",
              bs::explain_grouped_gemm(groups).c_str(), 100 * error);
  return error < 0.25 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
