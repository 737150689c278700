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

  __device__ __forceinline__ void prefetch() const { prefetch_angles(how_.input, place_.row, threadIdx.x % 4); }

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
