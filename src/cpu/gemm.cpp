#include "cpu/cpu.hpp"

namespace blockscale::cpu {

bool has_avx2() { return false; }

void gemm(std::span<const Product> products, const GemmOptions& /*options*/) { reference_gemm(products); }

}  // namespace blockscale::cpu
