// Quantizers and conversions on the CPU: the shared code of a run, looped over rows on every thread.
#include "cpu/cpu.hpp"
#include "cpu/parallel.hpp"

namespace blockscale::cpu {
namespace {

/// Calls visit(batch, row), giving each task enough rows to be worth its start.
template <class Visit>
void for_each_row(const RunExtent& extent, Visit visit) {
  const std::int64_t rows = extent.batches * extent.rows;
  const std::int64_t step = 2048 / (extent.runs + 1) + 1;
  parallel_for(ceil_div(rows, step), [&](std::int64_t task) {
    for (std::int64_t i = task * step; i < std::min(rows, (task + 1) * step); ++i) {
      visit(i / extent.rows, static_cast<int>(i % extent.rows));
    }
  });
}

/// Rows and runs of one batch, each from the first up to the second.
struct Region {
  std::int64_t batch;
  std::pair<int, int> rows;
  std::pair<int, int> runs;
};

RunValues read(const Quantizer& quantizer, std::int64_t batch, int row, int run) {
  if (!quantizer.input.is_plain()) return quantizer.read(batch, row, run);
  RunValues values;
  with_dtype(quantizer.x.dtype, [&]<class In>(In) {
    values = widen_run<In>(load_item<RunBits<In>>(quantizer.source<In>(batch, row, run)));
  });
  return values;
}

/// Of the part of a region that is valid.
float amax_of(const Quantizer& quantizer, const Region& region, bool finite) {
  float amax = 0;
  for (int row = region.rows.first; row < std::min(region.rows.second, quantizer.valid_rows(region.batch)); ++row) {
    for (int run = region.runs.first; run < std::min(region.runs.second, quantizer.runs()); ++run) {
      const auto bits = bits_as<RunBits<Float32>>(read(quantizer, region.batch, row, run));
      amax = larger_magnitude(amax, finite ? finite_amax<Float32>(bits) : run_amax<Float32>(bits));
    }
  }
  return amax;
}

float row_amax(const Quantizer& quantizer, std::int64_t batch, int row) {
  return amax_of(quantizer, {batch, {row, row + 1}, {0, quantizer.runs()}}, true);
}

template <class Rules>
void quantize_block(const Quantizer& quantizer, const Rules& rules, const Region& block) {
  const float amax = amax_of(quantizer, block, Rules::kFiniteAmax);
  for (int row = block.rows.first; row < block.rows.second; ++row) {
    const RowWriter writer(quantizer.out, sizes_of(Rules::kFormat, quantizer.out.storage), block.batch, row);
    for (int run = block.runs.first; run < block.runs.second; ++run) {
      QuantizedRun result;
      if (row < quantizer.valid_rows(block.batch) && run < quantizer.runs()) {
        result = rules.quantize(read(quantizer, block.batch, row, run), amax);
      }
      writer.write_codes(run, result.codes);
      writer.write_scale(run, result.scale);
    }
  }
}

template <class Rules>
void quantize_blocks(const Quantizer& quantizer) {
  constexpr int kRuns = sizes_of(Rules::kFormat).block / kRunLength;
  const FormatSizes sizes = sizes_of(Rules::kFormat, quantizer.out.storage);
  const RunExtent& extent = quantizer.out.scaled;
  for_each_row({extent.batches, ceil_div(extent.rows, sizes.block_rows), extent.runs},
               [&](std::int64_t batch, int band) {
                 const int row = band * sizes.block_rows;
                 const float amax = quantizer.by_row() ? row_amax(quantizer, batch, row) : 0;
                 const auto rules = quantizer.start_row<Rules>(batch, row, amax, true);
                 for (int run = 0; run < extent.runs; run += kRuns) {
                   quantize_block(quantizer, rules, {batch, {row, row + sizes.block_rows}, {run, run + kRuns}});
                 }
               });
}

}  // namespace

void quantize(const Quantizer& quantizer) {
  if (quantizer.by_tensor()) {
    std::fill_n(quantizer.amax, quantizer.x.shape.batches, 0);
    for_each_row(runs_of(quantizer.x.shape), [&](std::int64_t batch, int row) {
      raise_to(quantizer.amax + batch, bits_as<std::uint32_t>(row_amax(quantizer, batch, row)));
    });
  }
  with_rules(quantizer.out.format, quantizer.options.rule,
             [&]<class Rules>(std::type_identity<Rules>) { quantize_blocks<Rules>(quantizer); });
}

void sweep(const Sweep& any) {
  std::visit(
      [](const auto& pass) {
        const RunExtent extent = pass.extent();
        if (extent.runs == 0) return;
        for_each_row(extent, [&](std::int64_t batch, int row) {
          for (int run = 0; run < extent.runs; ++run) pass(batch, row, run);
        });
      },
      any);
}

}  // namespace blockscale::cpu
