// Reads Python's objects where they are, as the arguments of a bound function.
#pragma once

#include <memory_resource>

#include "arguments.hpp"
#include "cpython.hpp"

namespace blockscale::python {

/// It is filled under Python's lock, and may then be used without it while the objects live and are not changed.
class BorrowedArguments {
 public:
  /// `ffi_object` is the class `tvm_ffi.Object`.
  explicit BorrowedArguments(PyObject* ffi_object) : ffi_object_(ffi_object) {}

  /// Whether each object is None, a number, a string, a HeldView that is not stale, or an ordinary PyTorch tensor.
  /// If not, Python may have an exception set.
  bool read(std::span<PyObject* const> objects);

  [[nodiscard]] std::span<ffi::AnyView> values() { return values_; }

  // These are the first tensor's: null and the CPU if there is none.
  [[nodiscard]] const DLPackExchangeAPI* framework() const { return framework_; }
  [[nodiscard]] DLDevice device() const { return tensors_.empty() ? DLDevice{kDLCPU, 0} : tensors_.front().device; }

 private:
  bool add(PyObject* object);
  bool add_view(PyObject* object);
  bool add_tensor(PyObject* object, PyObject* type);

  PyObject* ffi_object_;
  PyObject* tensor_type_ = nullptr;  ///< The last that was seen.
  const DLPackExchangeAPI* framework_ = nullptr;
  std::array<std::byte, 2048> memory_;  // spares a lone product the heap
  std::pmr::monotonic_buffer_resource arena_{memory_.data(), memory_.size()};
  std::pmr::vector<ffi::AnyView> values_{&arena_};
  std::pmr::vector<DLTensor> tensors_{&arena_};
};

}  // namespace blockscale::python
