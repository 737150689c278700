// What the rest of the library asks of the CPU. Groups have one batch each, and no empty output.
#pragma once

#include "blockscale/gemm.hpp"
#include "format/quantizer.hpp"

namespace blockscale::cpu {

/// Plain loops, for any processor.
void reference_gemm(std::span<const Group> groups);

/// Whether this processor can run avx2_gemm.
bool has_avx2();

void avx2_gemm(std::span<const Group> groups);

void quantize(const Quantizer& quantizer);

void dequantize(const QuantizedView& q, const DenseOutput& out);

}  // namespace blockscale::cpu
