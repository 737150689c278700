// The kinds of block-scaled multiplication, and of their elements, by their names in PTX.
#pragma once

namespace blockscale::cuda::isa {

enum class MmaKind {
  mxf4nvf4,  ///< 64 packed E2M1 codes a row, with four E4M3 scales.
  mxf4,      ///< The same with two E8M0 scales.
  mxf8f6f4,  ///< 32 codes of any type, with one E8M0 scale.
};

enum class Element { e4m3, e2m3, e3m2, e2m1 };

}  // namespace blockscale::cuda::isa
