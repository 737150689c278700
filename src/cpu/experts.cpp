// Mixtures of experts. The CPU can read the routing, so each expert's rows become an ordinary product.
#include <numeric>
#include <vector>

#include "cpu/cpu.hpp"
#include "cpu/parallel.hpp"

namespace blockscale::cpu {
namespace {

/// Copies the rows that the sources name, and makes `a` the copy.
std::vector<std::uint8_t> gather(Matrix& a, std::span<const std::int32_t> sources) {
  const std::int64_t row_bytes = std::int64_t{a.cols} * a.bits / 8;
  std::vector<std::uint8_t> copy(sources.size() * row_bytes);
  for (auto to = copy.begin(); const std::int32_t source : sources)
    to = std::copy_n(a.code_at(source, 0), row_bytes, to);
  a.codes = copy.data();
  a.code_stride = row_bytes;
  return copy;
}

}  // namespace

void routed_gemm(const RoutedProduct& routed, Backend backend, const GemmOptions& options) {
  const Experts& experts = routed.experts;
  Product all = routed.product;
  std::vector<std::uint8_t> gathered;
  if (experts.sources != nullptr) {
    gathered = gather(all.a, std::span(experts.sources, experts.sizes[experts.count - 1]));
  }
  std::vector<Product> products;
  std::vector<int> first_rows;
  for (int expert = 0; expert < experts.count; ++expert) {
    const Rows rows = experts.rows_of(expert, all.a.rows);
    if (rows.count == 0) continue;
    products.emplace_back(part_of(all, experts, expert)).a.rows = rows.count;
    first_rows.push_back(rows.first);
  }
  backend == Backend::cpu ? gemm(products, options, first_rows) : reference_gemm(products, first_rows);
}

void sort_slots(const SlotSort& sort) {
  const auto id_of = [&](int slot) { return index_at(sort.ids, 0, sort.id_offset(slot)); };
  std::int32_t* const next = sort.ends;  // each is first a count, then its expert's next row, and so at last its end
  std::fill_n(next, sort.experts, 0);
  for (int slot = 0; slot < sort.slots; ++slot) {
    if (sort.is_expert(id_of(slot))) ++next[id_of(slot)];
  }
  std::exclusive_scan(next, next + sort.experts, next, 0);
  for (int slot = 0; slot < sort.slots; ++slot) {
    if (sort.is_expert(id_of(slot))) {
      sort.place(slot, next[id_of(slot)]++);
    } else {
      sort.rows[slot] = kNoRow;
    }
  }
}

void combine_slots(const SlotCombine& combine) {
  with_dtype(combine.dtype, [&]<class Result>(Result) {
    with_dtype(combine.weights.dtype, [&]<class Weight>(Weight) {
      parallel_for(combine.out.shape.rows, [&](std::int64_t token) {
        for (int col = 0; col < combine.out.shape.cols; col += SlotCombine::kWidth) {
          combine.write_piece<Result, Weight, 1>(token, col, [] {});
        }
      });
    });
  });
}

}  // namespace blockscale::cpu
