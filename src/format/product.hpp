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

inline Product product_of(const Group& group, std::int64_t batch) {
  const DenseOutput& out = group.out;
  return {group.dense_a ? matrix_of(*group.dense_a, batch) : matrix_of(group.a, batch),
          matrix_of(group.b, batch),
          {static_cast<std::byte*>(out.data) + batch * out.batch_stride * element_bytes(out.dtype), out.row_stride,
           out.dtype, values_of(group.alpha, batch), values_of(group.dense_a ? Factor{} : group.a.global_scale, batch),
           values_of(group.b.global_scale, batch), values_of(group.bias, batch, -0.0F),
           values_of(group.row_scale, batch, 1.0F)}};
}

}  // namespace blockscale
