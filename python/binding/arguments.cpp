#include "arguments.hpp"

#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <cmath>
#include <limits>

namespace blockscale::python {
namespace {

DType float_type(const Array& array) {
  return static_cast<DType>(expect_dtype(array, {kFloat32, kFloat16, kBFloat16}));
}

/// Allocating takes as long as a launch, so each thread keeps a small buffer for the default stream. That stream is
/// never destroyed and never captured, and it runs one thread's calls in order.
ffi::Tensor gpu_memory(std::int64_t bytes, const Context& context) {
  constexpr std::int64_t kMostKept = 32'000'000;
  const auto allocate = [&] {
    return ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, ffi::ShapeView(&bytes, 1), kUint8,
                                     {kDLCUDA, context.device});
  };
  if (context.stream != nullptr || bytes > kMostKept) return allocate();
  thread_local ffi::Tensor kept;
  if (!kept.defined() || kept.device().device_id != context.device || kept.numel() < bytes) {
    kept = ffi::Tensor();  // first, so that the old and the new are never held together
    kept = allocate();
  }
  return kept;
}

}  // namespace

std::string tuple_text(std::span<const std::int64_t> items) {
  std::string text = "(";
  for (const std::int64_t item : items) text += concat(text.size() == 1 ? "" : ", ", item);
  return text + (items.size() == 1 ? ",)" : ")");
}

std::size_t expect_dtype(const Array& array, std::initializer_list<DLDataType> types) {
  const auto* const found = std::ranges::find_if(types, [&](DLDataType type) { return type == array.dtype; });
  if (found != types.end()) return found - types.begin();
  std::string expected;
  for (const DLDataType type : types) expected += concat(expected.empty() ? "" : " or ", type);
  refuse_type(array.name, " has dtype ", array.dtype, "; expected ", expected);
}

Matrices matrices(const Array& array) {
  if (array.ndim != 2 && array.ndim != 3) {
    refuse(array.name, " has shape ", array.shape_text(), "; expected (rows, columns) or (batches, rows, columns)");
  }
  const int rows = array.ndim - 2;
  if (array.shape[rows + 1] > 1 && array.strides[rows + 1] != 1 && array.size() != 0) {
    refuse(array.name, " has a stride of ", array.strides[rows + 1], " along its rows; expected 1");
  }
  return {{array.shape[rows], array.shape[rows + 1], rows == 1 ? array.shape[0] : 1},
          array.strides[rows],
          rows == 1 ? array.strides[0] : 0};
}

std::int64_t Array::size() const {
  std::int64_t size = 1;
  for (int d = 0; d < ndim; ++d) size *= shape[d];
  return size;
}

std::string Array::shape_text() const { return tuple_text(std::span(shape).first(ndim)); }

std::string Array::strides_text() const { return tuple_text(std::span(strides).first(ndim)); }

Array Array::batches_first() const {
  if (ndim != 3) refuse(name, " has shape ", shape_text(), "; expected (rows, columns, batches)");
  return {name, data, dtype, ndim, {shape[2], shape[0], shape[1]}, {strides[2], strides[0], strides[1]}};
}

std::optional<Array> Array::merged(int first, int end) const {
  std::int64_t size = 1;
  std::int64_t stride = 0;
  for (int d = end - 1; d >= first; size *= shape[d--]) {
    if (size == 1) stride = strides[d];
    if (shape[d] != 1 && strides[d] != size * stride && this->size() != 0) return std::nullopt;
  }
  Array result = *this;
  result.ndim = first + 1 + ndim - end;
  result.shape[first] = size;
  result.strides[first] = stride;
  std::copy(shape.begin() + end, shape.begin() + ndim, result.shape.begin() + first + 1);
  std::copy(strides.begin() + end, strides.begin() + ndim, result.strides.begin() + first + 1);
  return result;
}

Array Call::array(const Argument& argument, ffi::AnyView value) {
  const auto found = value.try_cast<DLTensor*>();
  if (!found) refuse_type(argument, " is of type ", value.GetTypeKey(), "; expected a NumPy array or a PyTorch tensor");
  const DLTensor& tensor = **found;
  const DLDeviceType kind = tensor.device.device_type;
  if (kind != kDLCPU && kind != kDLCUDAHost && kind != kDLCUDA) {
    refuse(argument, " is on a device of DLPack type ", static_cast<int>(kind), "; expected the CPU or a CUDA device");
  }
  expect_device(argument, kind == kDLCUDA ? tensor.device.device_id : kCpu);
  if (tensor.ndim > Array::kMaxDims)
    refuse(argument, " has ", tensor.ndim, " dimensions; expected at most ", Array::kMaxDims);

  Array array{argument, static_cast<std::byte*>(tensor.data) + tensor.byte_offset, tensor.dtype, tensor.ndim, {}, {}};
  for (int d = 0; d < tensor.ndim; ++d) {
    array.shape[d] = tensor.shape[d];
    // An empty dimension may come with a stride of 0, which would read as one item shared by all.
    array.strides[d] = tensor.shape[d] > 1 ? tensor.strides[d] : 1 - tensor.shape[d];
  }
  return array;
}

void Call::expect_device(const Argument& argument, int device) {
  if (!device_) {
    device_ = device;
    first_ = argument;
  } else if (device != *device_) {
    refuse(argument, " is on ", device_name(device), "; expected ", device_name(*device_), ", where ", first_, " is");
  }
}

Factor Call::factor(const Argument& argument, ffi::AnyView value, const Shape& of) {
  if (value == nullptr) return {};
  if (const auto number = value.try_cast<double>()) {
    if (std::isfinite(*number) && std::abs(*number) > std::numeric_limits<float>::max()) {
      refuse(argument, " is ", *number, "; expected a number that FP32 can hold");
    }
    return {static_cast<float>(*number)};
  }
  if (!value.try_cast<DLTensor*>())
    refuse_type(argument, " is of type ", value.GetTypeKey(), "; expected a number or an array");
  const Array values = array(argument, value);
  expect_dtype(values, {kFloat32});
  const int last = values.ndim - 1;
  const bool rows_fit = last < 0 || values.shape[last] == 1 || values.shape[last] == of.rows;
  const bool batches_fit = last < 1 || values.shape[0] == 1 || values.shape[0] == of.batches;
  if (last > 1 || !rows_fit || !batches_fit) {
    if (of.rows == 1 && of.batches == 1)
      refuse(argument, " has shape ", values.shape_text(), "; expected (): one value");
    if (of.rows == 1) refuse(argument, " has shape ", values.shape_text(), "; expected () or (", of.batches, ", 1)");
    refuse(argument, " has shape ", values.shape_text(), "; expected (), (", of.rows, ",), (", of.batches, ", 1) or (",
           of.batches, ", ", of.rows, ")");
  }
  return {
      1.0F,
      {static_cast<const float*>(values.data), last < 0 ? 0 : values.strides[last], last < 1 ? 0 : values.strides[0]}};
}

const std::int32_t* Call::counts(ffi::AnyView value, const Shape& of, const Argument& argument) {
  if (value == nullptr) return nullptr;
  const Array values = array(argument, value);
  expect_dtype(values, {kInt32});
  if (values.ndim > 1 || values.size() != of.batches) {
    refuse(argument, " has shape ", values.shape_text(), "; expected (", of.batches, ",), one for each batch");
  }
  if (of.batches > 1 && values.strides[0] != 1)
    refuse(argument, " has a stride of ", values.strides[0], "; expected 1");
  return static_cast<const std::int32_t*>(values.data);
}

Context Call::context() const {
  if (device() == kCpu) return {};
  return {device(), TVMFFIEnvGetStream(kDLCUDA, device())};
}

Context Call::context(std::size_t workspace_bytes) {
  Context result = context();
  if (result.device == kCpu) {
    cpu_workspace_.resize(workspace_bytes);
    result.workspace = cpu_workspace_;
  } else if (workspace_bytes != 0) {
    gpu_workspace_ = gpu_memory(static_cast<std::int64_t>(workspace_bytes), result);
    result.workspace = {static_cast<std::byte*>(gpu_workspace_.data_ptr()), workspace_bytes};
  }
  return result;
}

VectorView vector_view(const Array& array, std::int64_t length, std::int64_t batches) {
  const DType dtype = float_type(array);
  const bool batched = array.ndim == 2 && (array.shape[0] == batches || array.shape[0] == 1);
  if ((array.ndim != 1 && !batched) || array.shape[array.ndim - 1] != length) {
    refuse(array.name, " has shape ", array.shape_text(), "; expected (", length, ",)",
           batches == 1 ? "" : concat(" or (", batches, ", ", length, ")"));
  }
  return {array.data, dtype, array.strides[array.ndim - 1], batched ? array.strides[0] : 0};
}

DenseOutput dense(const Array& array) {
  const DType dtype = float_type(array);
  const Matrices layout = matrices(array);
  return {array.data, dtype, layout.shape, layout.row_stride, layout.batch_stride};
}

}  // namespace blockscale::python
