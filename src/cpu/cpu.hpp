// What the rest of the library asks of the CPU. No product has an empty output.
#pragma once

#include "format/experts.hpp"
#include "format/slots.hpp"
#include "format/sweeps.hpp"

namespace blockscale::cpu {

/// Plain loops, for any processor. With `first_rows`, each product's rows start at that row of its a and its output.
void reference_gemm(std::span<const Product> products, std::span<const int> first_rows = {});

/// Whether this processor has the vector instructions that `gemm` uses.
bool has_avx2();

/// The fastest kernel that this processor can run.
void gemm(std::span<const Product> products, const GemmOptions& options, std::span<const int> first_rows = {});

/// `backend` is `cpu` or `reference`.
void routed_gemm(const RoutedProduct& routed, Backend backend, const GemmOptions& options);

/// There is a slot, and an expert.
void sort_slots(const SlotSort& sort);

void combine_slots(const SlotCombine& combine);

/// Its input is not empty.
void quantize(const Quantizer& quantizer);

void sweep(const Sweep& any);

}  // namespace blockscale::cpu
