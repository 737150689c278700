// The ways in which a converter's lane gets its run of each stage. Each has a loop of its own, since a converter's
// instructions can set the pace of the whole block.
#pragma once

#include "cuda/common/rounding.cuh"
#include "cuda/common/token_decoders.cuh"

namespace blockscale::cuda::sm90 {

/// A lane's run in the first stage.
struct RunPlace {
  const Matrix& a;
  int row;
  int col;

  [[nodiscard]] __device__ const std::uint8_t* codes() const {
    return ptx::opaque(a.codes + row * a.code_stride + col / 8 * a.bits);
  }
};

// Past the end of K each gives zeros.

template <class Decoder>
class QuantizedRuns {
 public:
  struct Stored {
    Codes<Decoder::kBits> codes;
    std::uint32_t scales;
  };

  __device__ QuantizedRuns(const Decoder& decoder, const RunPlace& place)
      : decoder_(decoder),
        codes_(place.codes()),
        scales_(place.a, place.row, place.col),
        cols_(place.a.cols - place.col) {}

  [[nodiscard]] __device__ __forceinline__ Stored load(int stage) const {
    constexpr int kBits = Decoder::kBits;
    const int present = cols_ - stage * plan::kStageK;
    return {load_run<kBits, std::conditional_t<kBits == 8, uint4, uint2>>(
                ptx::advanced(codes_, stage, plan::kStageK / 8 * kBits), present),
            scales_.load(stage, present > 0, Decoder::kScaleBytes == 2)};
  }

  [[nodiscard]] __device__ __forceinline__ ConvertedRun convert(const Stored& run, int /*stage*/) const {
    return ConvertedRun::of(decoder_, run.codes, run.scales);
  }

 private:
  const Decoder& decoder_;
  const std::uint8_t* codes_;
  RunScales scales_;
  int cols_;
};

/// BF16 values in whole rows, which it may quantize to MXFP8.
template <bool Quantizes>
class PlainRuns {
 public:
  using Stored = Codes<16>;

  __device__ PlainRuns(const RunPlace& place, Rule rule)
      : values_(place.codes()), cols_(place.a.cols - place.col), rule_(rule) {}

  [[nodiscard]] __device__ __forceinline__ Stored load(int stage) const {
    return load_run<16, uint4>(ptx::advanced(values_, stage, 2 * plan::kStageK), cols_ - stage * plan::kStageK);
  }

  [[nodiscard]] __device__ __forceinline__ ConvertedRun convert(Stored run, int /*stage*/) const {
    const bool fits = !Quantizes || round_to_mxfp8(run, rule_);
    return ConvertedRun::of(run, fits);
  }

 private:
  const std::uint8_t* values_;
  int cols_;
  Rule rule_;
};

/// The same, quantized after a rotation of whole runs. A lane loads its angles a turn ahead too.
template <class Angle>
class RotatedRuns {
 public:
  using Stored = Codes<16>;

  __device__ RotatedRuns(const RunPlace& place, const QuantizingInput& how)
      : plain_(place, how.rule), place_(place), input_(how.input) {}

  [[nodiscard]] __device__ __forceinline__ Stored load(int stage) const { return plain_.load(stage); }

  /// To extend the position's sign would wait for it. Without that, a negative one is past the end of the cache.
  __device__ __forceinline__ void begin(int stage) {
    const auto& [data, is_int64, stride] = input_.positions;
    const std::int64_t at = place_.row * stride;
    position_ = is_int64 ? static_cast<const std::uint64_t*>(data)[at] : static_cast<const std::uint32_t*>(data)[at];
    look_ahead(stage);
  }

  __device__ __forceinline__ void look_ahead(int stage) {
    const int col = stage * plan::kStageK + place_.col;
    const int index = input_.rotated_index(col);
    rotates_ = index >= 0 && col < place_.a.cols;
    if (!rotates_) return;
    const auto* const row = input_.angles_at(static_cast<std::int64_t>(ptx::opaque_wide(position_)));
    is_outside_ = row == nullptr;
    if (is_outside_) return;
    const uint4* const cosines = reinterpret_cast<const uint4*>(row) + static_cast<unsigned>(index) / kRun * kPieces;
    const uint4* const sines = cosines + static_cast<unsigned>(input_.cache.shape.cols) / kRun * kPieces;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      angles_[0][i] = ptx::load(cosines + i);
      angles_[1][i] = ptx::load(sines + i);
    }
  }

  [[nodiscard]] __device__ __forceinline__ ConvertedRun convert(Stored run, int stage) const {
    if (rotates_) {
      auto halves = bits_as<std::array<RunBits<BFloat16>, 2>>(run);
      const auto [cosines, sines] = bits_as<std::array<AngleBits<Angle>, 2>>(angles_);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const RunValues turned = rotated(widen_run<BFloat16>(halves[i]), widen_angles<Angle>({cosines[i], sines[i]}));
        halves[i] = bits_as<RunBits<BFloat16>>(round_to_odd(turned));
      }
      run = bits_as<Stored>(halves);
      if (is_outside_) run[0] = ~0U;  // one NaN takes the whole block
    }
    return plain_.convert(run, stage);
  }

 private:
  static constexpr int kPieces = sizeof(AngleBits<Angle>) / sizeof(uint4);  ///< Of a run's cosines, or its sines.

  PlainRuns<true> plain_;
  RunPlace place_;
  const Input& input_;
  std::uint64_t position_ = 0;
  std::array<std::array<uint4, kPieces>, 2> angles_{};
  bool rotates_ = false;  ///< The next run, to which the angles belong.
  bool is_outside_ = false;
};

/// Any other values that are to be quantized: in FP16, in spans, or rotated.
class GeneralRuns {
 public:
  using Stored = Codes<16>;

  __device__ GeneralRuns(const RunPlace& place, const QuantizingInput& how)
      : place_(place), how_(how), row_(RunPlace{place.a, place.row, 0}.codes()) {}

  [[nodiscard]] __device__ __forceinline__ Stored load(int stage) const {
    const int col = col_of(stage);
    const auto half = [&](int first) {  // a span may end between them
      return load_run<8, uint4>(row_ + 2 * how_.input.offset(first), col < place_.a.cols ? kRun : 0);
    };
    return bits_as<Stored>(std::array{half(col), half(col + kRunLength)});
  }

  __device__ __forceinline__ void begin(int /*stage*/) const {
    prefetch_angles(how_.input, place_.row, threadIdx.x % 4);
  }

  [[nodiscard]] __device__ __forceinline__ ConvertedRun convert(Stored run, int stage) const {
    const bool fits = quantize_run(run, how_, place_.a, place_.row, col_of(stage));
    return ConvertedRun::of(run, fits);
  }

 private:
  [[nodiscard]] __device__ int col_of(int stage) const { return stage * plan::kStageK + place_.col; }

  RunPlace place_;
  const QuantizingInput& how_;
  const std::uint8_t* row_;
};

}  // namespace blockscale::cuda::sm90
