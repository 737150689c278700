#include "plan/prepared.hpp"

#include "format/formats.hpp"

namespace blockscale::plan {

// A GPU's tiles of codes and atoms of scales are multiples of 128 bytes, so each starts as aligned as the buffer.
PreparedLayout::PreparedLayout(const QuantizedView& q, int device)
    : format_(q.format),
      shape_(q.shape),
      storage_{device == kCpu ? CodeLayout::packed : CodeLayout::prepared,
               q.format == Format::fp8_block ? sizes_of(q.format, q.storage).block_rows : 0},
      scale_layout_(device != kCpu && sizes_of(q.format).scale_bytes == 1 ? ScaleLayout::interleaved
                                                                          : ScaleLayout::plain),
      code_bytes_(shape_.batches * code_bytes(format_, shape_, storage_)),
      scale_bytes_(shape_.batches * scale_bytes(format_, scale_layout_, shape_, storage_)),
      scale_by_row_(q.global_scale.array.data != nullptr && q.global_scale.array.row_stride != 0),
      scale_by_batch_(q.global_scale.array.data != nullptr && q.global_scale.array.batch_stride != 0) {}

std::size_t PreparedLayout::global_scale_offset() const { return round_up(code_bytes_ + scale_bytes_, sizeof(float)); }

std::size_t PreparedLayout::bytes() const {
  return global_scale_offset() +
         (scale_by_row_ ? shape_.rows : 1) * (scale_by_batch_ ? shape_.batches : 1) * sizeof(float);
}

QuantizedOutput PreparedLayout::in(std::span<std::byte> buffer) const {
  auto* const base = reinterpret_cast<std::uint8_t*>(buffer.data());
  // A stride of 0 would ask for one value where there is room for none.
  const std::int64_t in_batch = scale_by_row_ ? std::max<std::int64_t>(shape_.rows, 1) : 1;
  const Strided<float> global{reinterpret_cast<float*>(base + global_scale_offset()), scale_by_row_ ? 1 : 0,
                              scale_by_batch_ ? in_batch : 0};
  return quantized_output(format_, shape_, {base, code_bytes_}, {base + code_bytes_, scale_bytes_}, scale_layout_,
                          global, storage_);
}

}  // namespace blockscale::plan
