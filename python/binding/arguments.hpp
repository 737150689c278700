// Turns Python's arguments into the library's views, refusing whatever a view cannot express.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <array>
#include <optional>

#include "blockscale/blockscale.hpp"
#include "plan/refuse.hpp"

namespace blockscale::python {

namespace ffi = tvm::ffi;

/// Raises Python's TypeError. InvalidArgument, from `refuse`, becomes its ValueError.
template <class... Parts>
[[noreturn]] [[gnu::cold]] void refuse_type(const Parts&... parts) {
  throw ffi::Error("TypeError", concat(parts...), "");
}

/// The enumerator with a given name.
template <class Enum>
Enum parse(const Argument& argument, ffi::AnyView value) {
  const auto text = value.try_cast<ffi::String>();
  const std::string_view given = text ? std::string_view(text->data(), text->size()) : "";
  for (int i = 0; !name(static_cast<Enum>(i)).empty(); ++i) {
    if (name(static_cast<Enum>(i)) == given) return static_cast<Enum>(i);
  }
  std::string known;
  for (int i = 0; !name(static_cast<Enum>(i)).empty(); ++i)
    known += concat(i == 0 ? "'" : ", '", name(static_cast<Enum>(i)), "'");
  if (!text) refuse_type(argument, " is of type ", value.GetTypeKey(), "; expected one of ", known);
  refuse(argument, " is '", given, "'; expected one of ", known);
}

inline constexpr DLDataType kUint8{kDLUInt, 8, 1};
inline constexpr DLDataType kInt32{kDLInt, 32, 1};
inline constexpr DLDataType kInt64{kDLInt, 64, 1};
inline constexpr DLDataType kFloat32{kDLFloat, 32, 1};
inline constexpr DLDataType kFloat16{kDLFloat, 16, 1};
inline constexpr DLDataType kBFloat16{kDLBfloat, 16, 1};

std::string tuple_text(std::span<const std::int64_t> items);

/// One array argument.
struct Array {
  static constexpr int kMaxDims = 8;

  Argument name;
  void* data;
  DLDataType dtype;
  int ndim;
  std::array<std::int64_t, kMaxDims> shape;
  std::array<std::int64_t, kMaxDims> strides;  ///< 0 along a size of 1.

  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] std::string shape_text() const;
  [[nodiscard]] std::string strides_text() const;

  /// Reads (rows, columns, batches), the GPU MODE task's order, as (batches, rows, columns).
  [[nodiscard]] Array batches_first() const;

  /// With the dimensions from `first` up to `end` as one, if the strides allow. None at all become a size of 1.
  [[nodiscard]] std::optional<Array> merged(int first, int end) const;
};

/// Reads the arrays of one call, which must all be on one device.
class Call {
 public:
  Array array(const Argument& argument, ffi::AnyView value);

  void expect_device(const Argument& argument, int device);
  [[nodiscard]] int device() const { return device_.value_or(kCpu); }

  /// None, a number, or FP32 values of shape (), [rows], [L, 1] or [L, rows] for matrices of shape `of`.
  Factor factor(const Argument& argument, ffi::AnyView value, const Shape& of);

  /// Checks that there is one count a batch.
  const std::int32_t* counts(ffi::AnyView value, const Shape& of, const Argument& argument = {"counts"});

  /// The device, with PyTorch's current stream for it.
  [[nodiscard]] Context context() const;

  /// The same with a workspace that lasts as long as this object. On a GPU it comes from PyTorch's allocator, which
  /// reuses memory in stream order and keeps a captured graph's memory for that graph.
  Context context(std::size_t workspace_bytes);

 private:
  std::optional<int> device_;
  Argument first_;
  ffi::Tensor gpu_workspace_;
  std::vector<std::byte> cpu_workspace_;
};

/// Returns which of the types the array has.
std::size_t expect_dtype(const Array& array, std::initializer_list<DLDataType> types);

/// Strides count the array's items.
struct Matrices {
  Shape shape;
  std::int64_t row_stride;
  std::int64_t batch_stride;
};

Matrices matrices(const Array& array);

DenseOutput dense(const Array& array);

inline DenseView read_only(const DenseOutput& x) { return {x.data, x.dtype, x.shape, x.row_stride, x.batch_stride}; }

/// From floats of shape [length] or [batches, length].
VectorView vector_view(const Array& array, std::int64_t length, std::int64_t batches);

}  // namespace blockscale::python
