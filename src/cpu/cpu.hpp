// What the rest of the library asks of the CPU. No product has an empty output.
#pragma once

#include "format/product.hpp"
#include "format/sweeps.hpp"

namespace blockscale::cpu {

/// Plain loops, for any processor.
void reference_gemm(std::span<const Product> products);

/// Whether this processor has the vector instructions that `gemm` uses.
bool has_avx2();

/// The fastest kernel that this processor can run.
void gemm(std::span<const Product> products, const GemmOptions& options);

/// Its input is not empty.
void quantize(const Quantizer& quantizer);

void sweep(const Sweep& any);

}  // namespace blockscale::cpu
