// Some columns of an operand. It finds their rows with less arithmetic than Matrix does.
#pragma once

#include "format/matrix.hpp"

namespace blockscale::cpu::avx2 {

/// Every format starts a block, and a group of interleaved scales, at each multiple of this many columns.
inline constexpr int kStep = 128;

class Stretch {
 public:
  /// The columns from `first`, which must start a step, but no more than `most`.
  Stretch(const Matrix& whole, std::int64_t first, int most)
      : matrix(whole),
        length(static_cast<int>(std::min<std::int64_t>(most, whole.cols - first))),
        codes_(whole.code_at(0, first)),
        scales_(whole.scales == nullptr ? nullptr : whole.scale_at(0, first)),
        blocks_(whole.cols / (whole.kind == Kind::nvfp4 ? Nvfp4::kBlock : Mx<E2M1>::kBlock)) {}

  [[nodiscard]] const std::uint8_t* codes(std::int64_t row) const { return codes_ + row * matrix.code_stride; }

  /// For the kinds that have scales.
  [[nodiscard]] const std::uint8_t* scales(std::uint64_t row) const {
    if (matrix.interleaved) return scales_ + Interleaved::offset<std::uint64_t>(row, 0, blocks_);
    return scales_ + static_cast<std::int64_t>(matrix.shared_scales ? row / 128 : row) * matrix.scale_stride;
  }

  Matrix matrix;
  int length;

 private:
  const std::uint8_t* codes_;
  const std::uint8_t* scales_;
  std::uint64_t blocks_;
};

}  // namespace blockscale::cpu::avx2
