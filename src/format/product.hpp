// One batch of one group: what a back end computes.
#pragma once

#include "blockscale/gemm.hpp"
#include "format/epilogue.hpp"
#include "format/matrix.hpp"

namespace blockscale {

struct Product {
  Matrix a;
  Matrix b;
  Epilogue epilogue;
};

inline Values values_of(const Factor& factor, std::int64_t batch) {
  if (factor.array.data == nullptr) return {nullptr, 0, factor.value, DType::float32};
  return {row_of(factor.array, 0, batch), factor.array.row_stride, 0, DType::float32};
}

inline Values values_of(const VectorView& vector, std::int64_t batch, float absent) {
  if (vector.data == nullptr) return {nullptr, 0, absent, DType::float32};
  return {static_cast<const std::byte*>(vector.data) + batch * vector.batch_stride * element_bytes(vector.dtype),
          vector.stride, 0, vector.dtype};
}

/// Sets where a batch of N columns goes. It may lie beside the others, if the output has only one batch.
inline void end_quantized(Epilogue& epilogue, const QuantizedResult& result, std::int64_t n, std::int64_t batch) {
  const QuantizedOutput& out = result.out;
  const std::int64_t own = out.shape.batches == 1 ? 0 : batch;
  const bool interleaved = out.scale_layout == ScaleLayout::interleaved;
  epilogue.out = row_of(out.codes, 0, own);
  epilogue.stride = out.codes.row_stride;
  epilogue.dtype = DType::bfloat16;
  epilogue.ending = Ending::quantized;
  epilogue.requantizer = {row_of(out.scales, 0, own),
                          interleaved ? out.shape.cols / sizes_of(out.format).block : out.scales.row_stride,
                          values_of(result.given, own),
                          out.global_scale.data == nullptr ? nullptr : row_of(out.global_scale, 0, own),
                          static_cast<std::int32_t>(out.global_scale.row_stride),
                          static_cast<std::int32_t>((batch - own) * n),
                          out.format,
                          resolved(result.rule, out.format),
                          result.global_scale == GlobalScaleMode::inverse,
                          interleaved};
}

/// It leaves `input` and `quantize_a` to the caller.
inline Product product_of(const Group& group, std::int64_t batch) {
  const DenseOutput& out = group.out;
  Product product{group.dense_a ? matrix_of(*group.dense_a, batch) : matrix_of(group.a, batch),
                  matrix_of(group.b, batch),
                  {static_cast<std::byte*>(out.data) + batch * out.batch_stride * element_bytes(out.dtype),
                   out.row_stride,
                   out.dtype,
                   values_of(group.alpha, batch),
                   values_of(group.dense_a ? Factor{} : group.a.global_scale, batch),
                   values_of(group.b.global_scale, batch),
                   values_of(group.bias, batch, -0.0F),
                   values_of(group.row_scale, batch, 1.0F),
                   Ending::plain,
                   {},
                   {}}};
  if (group.quantized_out) end_quantized(product.epilogue, *group.quantized_out, group.b.shape.rows, batch);
  return product;
}

}  // namespace blockscale
