// The CPU's vector kernels against the reference's loops, with which they share no decoding.
#include "cpu/cpu.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <random>

#include "cpu/overflow.hpp"
#include "format/item.hpp"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace blockscale {
namespace {

/// Bytes that end where a page that cannot be read begins. They start as 0xFF, which is NaN in every scale type.
class Guarded {
 public:
  explicit Guarded(std::size_t size) : page_(sysconf(_SC_PAGESIZE)), mapped_(round_up(size, page_) + page_) {
    base_ =
        static_cast<std::uint8_t*>(mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (base_ == MAP_FAILED || mprotect(base_ + mapped_ - page_, page_, PROT_NONE) != 0) throw std::bad_alloc();
    bytes = {base_ + mapped_ - page_ - size, size};
    std::ranges::fill(bytes, 0xFF);
  }
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;
  ~Guarded() { munmap(base_, mapped_); }

  std::span<std::uint8_t> bytes;

 private:
  std::size_t page_;
  std::size_t mapped_;
  std::uint8_t* base_;
};

struct Type {
  Kind kind;
  int bits;
  bool interleaved = false;
  bool shared_scales = false;
};

std::ostream& operator<<(std::ostream& out, const Type& type) {
  return out << "kind " << static_cast<int>(type.kind) << " in " << type.bits << " bits";
}

constexpr std::array kTypes{Type{Kind::nvfp4, 4},
                            Type{Kind::nvfp4, 4, true},
                            Type{Kind::mxfp4, 4},
                            Type{Kind::mxfp4, 4, true},
                            Type{Kind::mxfp6_e2m3, 6},
                            Type{Kind::mxfp6_e2m3, 8, true},
                            Type{Kind::mxfp6_e3m2, 6, true},
                            Type{Kind::mxfp6_e3m2, 8},
                            Type{Kind::mxfp8, 8},
                            Type{Kind::fp8, 8},
                            Type{Kind::fp8_block, 8},
                            Type{Kind::fp8_block, 8, false, true},
                            Type{Kind::float32, 32},
                            Type{Kind::float16, 16},
                            Type{Kind::bfloat16, 16}};
constexpr auto kQuantized = std::span(kTypes).first<12>();
constexpr Type kFloat32{Kind::float32, 32};

/// Random finite values, with gaps between the rows.
class Operand {
 public:
  Operand(Type type, int rows, int cols)
      : matrix(layout(type, rows, cols)),
        codes_((rows - 1) * matrix.code_stride + cols * type.bits / 8),
        scales_(scale_size(matrix)) {
    matrix.codes = codes_.bytes.data();
    if (!scales_.bytes.empty()) matrix.scales = scales_.bytes.data();
    std::mt19937 random(rows * 31 + cols);
    for (int row = 0; row < rows; ++row) {
      for (int col = 0; col < cols; col += 8) randomize(row, col, random);
    }
  }

  template <class Item>
  void set_code(int row, int col, Item item) {
    store_item(&codes_.bytes[matrix.code_at(row, col) - matrix.codes], item);
  }

  template <class Item>
  void set_scale(int row, int col, Item item) {
    store_item(&scales_.bytes[matrix.scale_at(row, col) - matrix.scales], item);
  }

  Matrix matrix;

 private:
  static Matrix layout(Type type, int rows, int cols) {
    const int code_stride = cols * type.bits / 8 + (is_dense(type.kind) ? 4 : 3);
    return {nullptr,
            nullptr,
            code_stride,
            scale_row_bytes(type.kind, cols) + (is_fp8(type.kind) ? 4 : 1),
            rows,
            cols,
            type.kind,
            static_cast<std::uint8_t>(type.bits),
            false,
            type.interleaved,
            type.shared_scales};
  }

  static int scale_row_bytes(Kind kind, int cols) {
    if (is_dense(kind)) return 0;
    const FormatSizes sizes = sizes_of(static_cast<Format>(kind));
    return ceil_div(cols, sizes.block) * sizes.scale_bytes;
  }

  static std::size_t scale_size(const Matrix& matrix) {
    const int bytes = scale_row_bytes(matrix.kind, matrix.cols);
    if (bytes == 0) return 0;
    if (matrix.interleaved) return round_up(matrix.rows, 128) * round_up(bytes, 4);
    return (matrix.rows - 1) / (matrix.shared_scales ? 128 : 1) * matrix.scale_stride + bytes;
  }

  /// Eight elements and their scale.
  void randomize(int row, int col, std::mt19937& random) {
    std::uniform_real_distribution<float> uniform(-2, 2);
    const std::int64_t first = matrix.code_at(row, col) - matrix.codes;
    for (int i = 0; i < matrix.bits; ++i) codes_.bytes[first + i] = random();
    for (int k = col; k < col + 8; ++k) {
      if (matrix.kind == Kind::float32) set_code(row, k, uniform(random));
      if (matrix.kind == Kind::float16) set_code(row, k, Float16::narrow(uniform(random)));
      if (matrix.kind == Kind::bfloat16) set_code(row, k, BFloat16::narrow(uniform(random)));
      if (std::isnan(matrix.element(row, k))) set_code<std::uint8_t>(row, k, 0);
    }
    if (matrix.kind == Kind::nvfp4) set_scale<std::uint8_t>(row, col, 0x28 + random() % 32);
    if (is_mx(matrix.kind)) set_scale<std::uint8_t>(row, col, 125 + random() % 4);
    if (matrix.kind == Kind::fp8_block) set_scale(row, col, uniform(random));
  }

  Guarded codes_;
  Guarded scales_;
};

constexpr Values kOne{nullptr, 0, 1.0F, DType::float32};
constexpr Values kNoBias{nullptr, 0, -0.0F, DType::float32};

std::vector<float> multiply(const Matrix& a, const Matrix& b, const GemmOptions& options = {}) {
  std::vector<float> out(static_cast<std::size_t>(a.rows) * b.rows, -12345.0F);
  const Product product{
      a, b, {out.data(), b.rows, DType::float32, kOne, kOne, kOne, kNoBias, kOne, Ending::plain, {}, {}}};
  cpu::gemm({&product, 1}, options);
  return out;
}

std::vector<double> values_of(const Matrix& matrix) {
  std::vector<double> values;
  for (int row = 0; row < matrix.rows; ++row) {
    for (int k = 0; k < matrix.cols; ++k) values.push_back(matrix.value(row, k));
  }
  return values;
}

/// Each element is within 2^-18 of the sum of its products' magnitudes, or is the same infinity or NaN.
void expect_product(const Matrix& a, const Matrix& b) {
  const std::vector<float> out = multiply(a, b);
  const std::vector<double> left = values_of(a);
  const std::vector<double> right = values_of(b);
  for (int m = 0; m < a.rows; ++m) {
    for (int n = 0; n < b.rows; ++n) {
      double sum = 0;
      double magnitude = 0;
      for (int k = 0; k < a.cols; ++k) {
        const double term = left[m * a.cols + k] * right[n * a.cols + k];
        sum += term;
        magnitude += std::abs(term);
      }
      const float got = out[m * b.rows + n];
      const bool right_number = got == static_cast<float>(sum) || std::abs(got - sum) <= 0x1p-18 * magnitude;
      ASSERT_TRUE(std::isnan(sum) ? std::isnan(got) : right_number)
          << got << " is not " << sum << " at " << m << ", " << n << " of " << a.rows << " by " << b.rows << " by "
          << a.cols;
    }
  }
}

Matrix first_rows(Matrix matrix, int rows) {
  matrix.rows = rows;
  return matrix;
}

TEST(Cpu, MultipliesEveryPairOfKinds) {
  for (const Type& a : kTypes) {
    for (const Type& b : kQuantized) {
      SCOPED_TRACE(testing::Message() << a << " by " << b);
      const int k = is_mx(a.kind) || is_mx(b.kind) ? 352 : 368;
      const Operand weights(b, 21, k);
      for (const int m : {1, 13}) expect_product(Operand(a, m, k).matrix, weights.matrix);
    }
  }
}

TEST(Cpu, CrossesTheEdgesOfTilesAndStretches) {
  for (const Type& type : kQuantized) {
    SCOPED_TRACE(type);
    const Operand deep(type, 3, 4256);
    for (int m = 1; m <= 14; ++m) expect_product(Operand(type, m, 4256).matrix, deep.matrix);
    for (const int m : {2, 259}) {
      for (const int k : {0, 32}) expect_product(Operand(type, m, k).matrix, Operand(type, 531, k).matrix);
    }
  }
}

/// Writes code k at column k, as far as the type's bits reach, but for those that are NaN.
void count_codes(Operand& operand, int row) {
  const Matrix& matrix = operand.matrix;
  for (int col = 0; col < matrix.cols; col += 8) {
    std::uint64_t codes = 0;
    for (int i = 0; i < 8; ++i) {
      const std::uint64_t code = (col + i) % 128 == 0x7F && matrix.kind >= Kind::mxfp8 ? 0 : col + i;
      codes |= code % (1U << matrix.bits) << (i * matrix.bits);
    }
    for (int byte = 0; byte < matrix.bits; ++byte) {
      operand.set_code<std::uint8_t>(row, col + ceil_div(8 * byte, matrix.bits), codes >> (8 * byte));
    }
  }
}

TEST(Cpu, DecodesEveryCodeWithEveryScaleExactly) {
  constexpr int kSize = 256;
  Operand identity(kFloat32, kSize, kSize);
  for (int i = 0; i < kSize * kSize; ++i) identity.set_code(i / kSize, i % kSize, i / kSize == i % kSize ? 1.0F : 0.0F);
  for (const Type& type : kQuantized) {
    SCOPED_TRACE(type);
    Operand b(type, kSize, kSize);
    for (int row = 0; row < kSize; ++row) {
      count_codes(b, row);
      for (int col = 0; col < kSize; col += 16) {
        if (type.kind == Kind::fp8_block) b.set_scale(row, col, E8M0::decode(row));
        if (!is_fp8(type.kind)) b.set_scale<std::uint8_t>(row, col, row);
      }
    }
    for (const int m : {8, kSize}) {
      for (int first = 0; first < kSize; first += m) {
        Matrix a = first_rows(identity.matrix, m);
        a.codes = a.code_at(first, 0);
        const std::vector<float> out = multiply(a, b.matrix);
        for (int i = 0; i < m * kSize; ++i) {
          const auto value = static_cast<float>(b.matrix.value(i % kSize, first + i / kSize));
          ASSERT_TRUE(std::isnan(value) ? std::isnan(out[i]) : out[i] == value) << out[i] << " is not " << value;
        }
      }
    }
  }
}

void fill_row(Operand& operand, int row, float value) {
  for (int k = 0; k < operand.matrix.cols; ++k) operand.set_code(row, k, value * static_cast<float>(1 + k % 3));
}

TEST(Cpu, ValuesOutsideFp32GiveTheRightNumberAndChangeNoOther) {
  constexpr int kCols = 160;
  constexpr int kHuge = 33;  // rows of b
  constexpr int kTiny = 2;
  for (const Type& type : kQuantized) {
    if (type.kind == Kind::nvfp4 || type.kind == Kind::fp8 || type.shared_scales) continue;
    SCOPED_TRACE(type);
    const Operand ordinary(type, 40, kCols);
    Operand b(type, 40, kCols);
    for (int k = 0; k < kCols; k += 32) {
      if (is_mx(type.kind)) {
        b.set_scale<std::uint8_t>(kHuge, k, 254);
        b.set_scale<std::uint8_t>(kTiny, k, 0);
      } else {
        b.set_scale(kHuge, k, 3e38F);
        b.set_scale(kTiny, k, 3e-44F);
      }
    }
    for (const int m : {3, 37}) {
      Operand a(kFloat32, m, kCols);
      fill_row(a, 0, 0x1p-149F);
      fill_row(a, m - 1, 0x1p125F);
      const std::vector<float> before = multiply(a.matrix, ordinary.matrix);
      const std::vector<float> after = multiply(a.matrix, b.matrix);
      const std::vector<float> swapped = multiply(b.matrix, b.matrix);
      const auto expect_sum = [&](float got, const Matrix& left, int row, int column) {
        double sum = 0;
        for (int k = 0; k < kCols; ++k) sum += left.value(row, k) * b.matrix.value(column, k);
        EXPECT_NEAR(got, sum, 1e-4 * std::abs(sum));
      };
      expect_sum(after[kHuge], a.matrix, 0, kHuge);
      expect_sum(after[(m - 1) * 40 + kTiny], a.matrix, m - 1, kTiny);
      expect_sum(swapped[kHuge * 40 + kTiny], b.matrix, kHuge, kTiny);
      for (int i = 0; i < m * 40; ++i) {
        if (i % 40 != kHuge && i % 40 != kTiny) {
          ASSERT_EQ(after[i], before[i]);
        }
      }
    }
  }
}

TEST(Cpu, NanAndInfinityStayInTheirRowsAndColumns) {
  for (const int m : {4, 20}) {
    Operand a(kFloat32, m, 96);
    Operand b({Kind::mxfp8, 8}, 19, 96);
    a.set_code(1, 95, std::nanf(""));
    a.set_code(2, 40, HUGE_VALF);
    b.set_code<std::uint8_t>(3, 70, 0xFF);
    b.set_code<std::uint8_t>(4, 0, 0x7F);
    b.set_scale<std::uint8_t>(18, 32, E8M0::kNan);
    expect_product(a.matrix, b.matrix);
  }
}

TEST(Cpu, SumsThatANanExplainsAreNotRedone) {
  Operand a(kFloat32, 2, 32);
  Operand b({Kind::mxfp4, 4}, 2, 32);
  a.set_code(0, 31, std::nanf(""));
  b.set_scale<std::uint8_t>(0, 0, E8M0::kNan);
  const float marked = std::nanf("77");
  std::array sums{marked, marked, marked, marked};
  cpu::redo_overflows({{a.matrix, b.matrix, {}}, 0, 0, 2, 2}, sums.data(), 2);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(bits_as<std::uint32_t>(sums[i]), bits_as<std::uint32_t>(marked));
  EXPECT_TRUE(std::isfinite(sums[3]));
}

TEST(Cpu, InvariantRowsDoNotDependOnM) {
  const Operand a(kFloat32, 260, 608);
  const Operand b({Kind::mxfp4, 4}, 50, 608);
  const std::vector<float> all = multiply(a.matrix, b.matrix, {.batch_invariant = true});
  for (const int m : {1, 2, 8, 17}) {
    EXPECT_EQ(multiply(first_rows(a.matrix, m), b.matrix, {.batch_invariant = true}),
              std::vector(all.begin(), all.begin() + m * 50));
  }
}

TEST(Cpu, BitsDoNotDependOnTheThreads) {
#ifdef _OPENMP
  const int threads = omp_get_max_threads();
  const Operand b({Kind::nvfp4, 4}, 150, 2064);
  for (const int m : {1, 8, 9, 17, 100}) {
    const Operand a(kFloat32, m, 2064);
    omp_set_num_threads(1);
    const std::vector<float> alone = multiply(a.matrix, b.matrix);
    omp_set_num_threads(7);
    EXPECT_EQ(multiply(a.matrix, b.matrix), alone);
  }
  omp_set_num_threads(threads);
#else
  GTEST_SKIP() << "this build has no OpenMP, and so one thread";
#endif
}

TEST(Cpu, EpilogueGivesTheBitsOfTheSharedOne) {
  constexpr int kRows = 70;
  constexpr int kColumns = 555;
  constexpr int kStride = kColumns + 2;
  const Operand a({Kind::nvfp4, 4}, kRows, 16);
  const Operand b({Kind::nvfp4, 4}, kColumns, 16);
  const std::vector<float> sums = multiply(a.matrix, b.matrix);
  // Powers of two make ties, and the range reaches FP16's subnormals and its overflow.
  std::vector<float> terms(2 * kColumns);
  for (int i = 0; i < 2 * kColumns; ++i) terms[i] = std::ldexp(i % 3 == 0 ? -1.37F : 1.0F, i % 29 - 18);
  terms[4] = -std::nanf("");
  terms[6] = HUGE_VALF;
  const Values each{terms.data(), 1, 0, DType::float32};
  const Values other{terms.data() + 9, 1, 0, DType::float32};
  const Values alternate{terms.data() + 7, 2, 0, DType::bfloat16};
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    for (const bool full : {false, true}) {
      std::vector<std::uint32_t> got(kRows * kStride, 0xABCDABCD);
      std::vector<std::uint32_t> expected = got;
      Product product{a.matrix,
                      b.matrix,
                      {got.data(),
                       kStride,
                       dtype,
                       kOne,
                       other,
                       each,
                       full ? other : kNoBias,
                       full ? alternate : kOne,
                       Ending::plain,
                       {},
                       {}}};
      cpu::gemm({&product, 1}, {});
      product.epilogue.out = expected.data();
      for (int i = 0; i < kRows * kColumns; ++i) product.epilogue.store(i / kColumns, i % kColumns, sums[i]);
      EXPECT_EQ(got, expected);
    }
  }
}

}  // namespace
}  // namespace blockscale
