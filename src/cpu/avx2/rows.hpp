// Readers of one row of a stretch, for each format. They move a step at a time, and count columns from there.
//
// A value that FP32 cannot hold is read as infinity or NaN, never as a wrong number; `redo_overflows` relies on that.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/avx2/codes.hpp"
#include "cpu/avx2/stretch.hpp"

namespace blockscale::cpu::avx2 {

// Scales are read times 2^Exponent, which undoes the bias of their codes.

template <class Scale, int Exponent>
inline const std::array<float, 256> kScaleValues = []() noexcept {
  std::array<float, 256> values{};
  for (std::uint32_t byte = 0; byte < values.size(); ++byte) values[byte] = ldexpf(Scale::decode(byte), Exponent);
  return values;
}();

/// One byte a block. Either layout keeps a row's scales in groups of four.
template <class F>
class ByteScales {
 public:
  static constexpr int kBlock = F::kBlock;

  ByteScales(const Stretch& stretch, std::int64_t row)
      : bytes_(stretch.scales(row)),
        group_stride_(stretch.matrix.interleaved ? Interleaved::kAtomBytes : Interleaved::kBlocks) {}

  template <int Exponent>
  [[nodiscard]] float at(std::size_t block) const {
    const std::size_t group = kGroups == 1 ? 0 : block / Interleaved::kBlocks;
    return kScaleValues<typename F::Scale, Exponent>[bytes_[group * group_stride_ + block % Interleaved::kBlocks]];
  }

  void step() { bytes_ += kGroups * group_stride_; }

 private:
  static constexpr int kGroups = kStep / kBlock / Interleaved::kBlocks;  // in a step

  const std::uint8_t* bytes_;
  std::size_t group_stride_;
};

class FloatScales {
 public:
  static constexpr int kBlock = Fp8Block::kBlock;

  FloatScales(const Stretch& stretch, std::int64_t row) : bytes_(stretch.scales(row)) {}

  /// NaN if the scale is so small that its product with a code would lose bits to underflow.
  template <int Exponent>
  [[nodiscard]] float at(std::size_t /*block*/) const {
    static_assert(kBlock == kStep);
    constexpr float kLeastCode = 0x1p-9F;
    const auto scale = load_item<float>(bytes_);
    return scale * kLeastCode / kLeastCode == scale ? scale * (1 << Exponent) : std::numeric_limits<float>::quiet_NaN();
  }

  void step() { bytes_ += sizeof(float); }

 private:
  const std::uint8_t* bytes_;
};

struct NoScales {
  static constexpr int kBlock = kStep;

  NoScales(const Stretch& /*stretch*/, std::int64_t /*row*/) {}

  template <int Exponent>
  [[nodiscard]] float at(std::size_t /*block*/) const {
    return 1 << Exponent;
  }

  void step() {}
};

template <class CodesType, class Scales>
struct QuantizedRow {
  static constexpr int kBits = CodesType::kBits;
  static constexpr int kBlock = Scales::kBlock;
  static constexpr int kStepBytes = kStep / 8 * kBits;

  const std::uint8_t* codes;
  Scales scales;

  QuantizedRow(const Stretch& stretch, std::int64_t row) : codes(stretch.codes(row)), scales(stretch, row) {}

  void step() {
    codes += kStepBytes;
    scales.step();
  }

  /// What `run` needs for the block that holds column k.
  [[nodiscard]] BLOCKSCALE_AVX2 __m256 factor(std::size_t k) const {
    return _mm256_set1_ps(scales.template at<CodesType::kExponent>(k / kBlock));
  }

  [[nodiscard]] BLOCKSCALE_AVX2 Run run(std::size_t k, __m256 factor) const {
    const __m256i halves = CodesType::halves(codes + k / 8 * kBits);
    return {_mm256_mul_ps(_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), factor),
            _mm256_mul_ps(_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)), factor)};
  }

  /// Calls sink.take(first + k, run) for each run of a whole step.
  template <class Sink>
  BLOCKSCALE_AVX2 void read_step(std::size_t first, Sink& sink) const {
#pragma GCC unroll 8
    for (std::size_t block = 0; block < kStep; block += kBlock) {
      const __m256 block_factor = factor(block);
#pragma GCC unroll 2
      for (std::size_t k = 0; k < kBlock; k += kRun) sink.take(first + block + k, run(block + k, block_factor));
    }
  }

  /// The same for a row's last step, which ends early.
  template <class Sink>
  BLOCKSCALE_AVX2 void read_rest(std::size_t first, std::size_t end, Sink& sink) const {
    for (std::size_t k = 0; first + k < end; k += kRun) sink.take(first + k, run(k, factor(k)));
  }
};

template <class F, int Bits = F::Element::kBits>
using BlockRow = QuantizedRow<Codes<typename F::Element, Bits>, ByteScales<F>>;

/// Calls `visit` with the std::type_identity of a quantized matrix's reader.
template <class Visit>
auto with_reader(const Matrix& matrix, Visit visit) {
  using std::type_identity;
  const bool bytes = matrix.bits == 8;
  switch (matrix.kind) {
    case Kind::nvfp4:
      return visit(type_identity<BlockRow<Nvfp4>>{});
    case Kind::mxfp4:
      return visit(type_identity<BlockRow<Mx<E2M1>>>{});
    case Kind::mxfp6_e2m3:
      return bytes ? visit(type_identity<BlockRow<Mx<E2M3>, 8>>{}) : visit(type_identity<BlockRow<Mx<E2M3>>>{});
    case Kind::mxfp6_e3m2:
      return bytes ? visit(type_identity<BlockRow<Mx<E3M2>, 8>>{}) : visit(type_identity<BlockRow<Mx<E3M2>>>{});
    case Kind::mxfp8:
      return visit(type_identity<BlockRow<Mx<E4M3>>>{});
    case Kind::fp8_block:
      return visit(type_identity<QuantizedRow<Codes<E4M3>, FloatScales>>{});
    default:
      return visit(type_identity<QuantizedRow<Codes<E4M3>, NoScales>>{});
  }
}

}  // namespace blockscale::cpu::avx2
