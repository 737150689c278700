// The checks of pointers and views that the validation of every call is made of.
#pragma once

#include <algorithm>
#include <array>

#include "format/dense.hpp"
#include "format/formats.hpp"
#include "plan/validate.hpp"

namespace blockscale::plan {

template <class Enum>
void validate_enum(const Argument& argument, Enum value) {
  if (name(value).empty()) refuse(argument, " is ", static_cast<int>(value), "; expected one of its enumerators");
}

inline void validate_pointer(const Argument& argument, const void* pointer, int alignment, bool used) {
  if (used && pointer == nullptr) refuse(argument, " is null; expected a pointer to its data");
  if (used && !is_aligned(pointer, alignment)) {
    refuse(argument, " is at ", pointer, "; expected an address that is a multiple of ", alignment);
  }
}

/// No two rows of an output may share memory. Batches may lie outside the rows or between them.
inline void validate_distinct_rows(const Argument& argument, const Shape& shape, std::int64_t row_stride,
                                   std::int64_t batch_stride) {
  if (is_empty(shape)) return;
  std::array<std::pair<std::int64_t, std::int64_t>, 2> axes{
      {{std::abs(row_stride), shape.rows}, {std::abs(batch_stride), shape.batches}}};
  std::ranges::sort(axes);
  std::int64_t span = shape.cols;
  for (const auto& [stride, size] : axes) {
    if (size > 1 && stride < span) {
      refuse(argument, " has a stride of ", stride, ", so its rows overlap; expected at least ", span);
    }
    span += stride * (size - 1);
  }
}

template <class Void>
void validate_dense(const Argument& argument, const BasicDenseView<Void>& view, const Shape& expected) {
  validate_enum(argument.dot("dtype"), view.dtype);
  validate_extent(argument, view.shape);
  if (view.shape != expected) refuse(argument, " has shape ", view.shape, "; expected ", expected);
  validate_pointer(argument, view.data, element_bytes(view.dtype), !is_empty(view.shape));
  if constexpr (!std::is_const_v<Void>)
    validate_distinct_rows(argument, view.shape, view.row_stride, view.batch_stride);
}

template <class View>
void validate_quantized(const Argument& argument, const View& q) {
  validate_shape(argument, q.format, q.scale_layout, q.shape, q.storage);
  validate_pointer(argument.dot("codes"), q.codes.data, 1, !is_empty(q.shape));
  const int scale_bytes = sizes_of(q.format).scale_bytes;
  validate_pointer(argument.dot("scales"), q.scales.data, scale_bytes, scale_bytes != 0 && !is_empty(q.shape));
  if (scale_bytes == 0 && q.scales.data != nullptr) {
    refuse(argument.dot("scales"), " is set; expected null, since ", name(q.format), " has only a global scale");
  }
  if (scale_bytes > 1 && (q.scales.row_stride % scale_bytes != 0 || q.scales.batch_stride % scale_bytes != 0)) {
    refuse(argument.dot("scales"), " has strides of ", q.scales.row_stride, " and ", q.scales.batch_stride,
           " bytes; expected multiples of ", scale_bytes);
  }
}

inline void validate_factor(const Argument& argument, const Factor& factor) {
  validate_pointer(argument, factor.array.data, sizeof(float), factor.array.data != nullptr);
}

inline void validate_operand(const Argument& argument, const QuantizedView& q) {
  validate_quantized(argument, q);
  validate_factor(argument.dot("global_scale"), q.global_scale);
}

}  // namespace blockscale::plan
