// Quantization and dequantization on the CPU: the shared block code, looped over rows on every thread.
#include <atomic>

#include "cpu/cpu.hpp"
#include "cpu/parallel.hpp"

namespace blockscale::cpu {
namespace {

/// Calls visit(batch, row), giving each task enough rows to be worth its start.
template <class Visit>
void for_each_row(std::int64_t batches, const ScaleExtent& extent, Visit visit) {
  const std::int64_t rows = batches * extent.rows;
  const std::int64_t step = 2048 / (extent.blocks + 1) + 1;
  parallel_for(ceil_div(rows, step), [&](std::int64_t task) {
    for (std::int64_t i = task * step; i < std::min(rows, (task + 1) * step); ++i)
      visit(i / extent.rows, i % extent.rows);
  });
}

template <class In>
void find_amax(const Quantizer& quantizer) {
  const Shape& shape = quantizer.x.shape;
  std::fill_n(quantizer.amax, quantize_workspace(shape, quantizer.options) / sizeof(float), 0);
  for_each_row(shape.batches, {shape.rows, quantizer.blocks()}, [&](std::int64_t batch, std::int64_t row) {
    if (row >= quantizer.valid_rows(batch)) return;
    std::uint32_t largest = 0;
    for (std::int64_t block = 0; block < quantizer.blocks(); ++block) {
      largest = std::max(largest, quantizer.finite_amax<In>(batch, row, block));
    }
    const std::atomic_ref shared(*quantizer.amax_of(batch, row));
    std::uint32_t seen = shared.load();
    while (seen < largest && !shared.compare_exchange_weak(seen, largest)) {
    }
  });
}

}  // namespace

void quantize(const Quantizer& quantizer) {
  const ScaleExtent extent = quantizer.extent();
  with_dtype(quantizer.x.dtype, [&]<class In>(In) {
    if (quantizer.is_dynamic()) find_amax<In>(quantizer);
    for_each_row(quantizer.x.shape.batches, extent, [&](std::int64_t batch, std::int64_t row) {
      for (std::int64_t block = 0; block < extent.blocks; ++block) quantizer.write_block<In>(batch, row, block);
    });
  });
  const Shape scales = quantizer.global_scales();
  for_each_row(scales.batches, {scales.rows, 0},
               [&](std::int64_t batch, std::int64_t row) { quantizer.write_global_scale(batch, row); });
}

void dequantize(const QuantizedView& q, const DenseOutput& out) {
  const ScaleExtent extent{q.shape.rows, q.shape.cols / Nvfp4::kBlock};
  with_dtype(out.dtype, [&]<class Out>(Out) {
    for_each_row(q.shape.batches, extent, [&](std::int64_t batch, std::int64_t row) {
      for (std::int64_t block = 0; block < extent.blocks; ++block) dequantize_block<Out>(q, out, batch, row, block);
    });
  });
}

}  // namespace blockscale::cpu
