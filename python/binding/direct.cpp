// A second way into a bound function, which reads PyTorch tensors where they are and so spares Python exporting them.
#include <tvm/ffi/extra/c_env_api.h>

#include "borrowed.hpp"

namespace blockscale::python {
namespace {

/// Gives a bound function the framework's stream and allocator, as apache-tvm-ffi's own calls do.
class FrameworkScope {
 public:
  FrameworkScope(const DLPackExchangeAPI* framework, DLDevice device) : device_(device) {
    if (device.device_type != kDLCUDA) return;
    void* stream = nullptr;
    if (framework->current_work_stream(kDLCUDA, device.device_id, &stream) != 0) throw ffi::EnvErrorAlreadySet();
    TVMFFIEnvSetStream(kDLCUDA, device.device_id, stream, &stream_);
    TVMFFIEnvSetDLPackManagedTensorAllocator(framework->managed_tensor_allocator, 0, &allocator_);
  }

  ~FrameworkScope() {
    if (device_.device_type != kDLCUDA) return;
    TVMFFIEnvSetStream(kDLCUDA, device_.device_id, stream_, nullptr);
    TVMFFIEnvSetDLPackManagedTensorAllocator(allocator_, 0, nullptr);
  }

  FrameworkScope(const FrameworkScope&) = delete;
  FrameworkScope& operator=(const FrameworkScope&) = delete;

 private:
  DLDevice device_;
  void* stream_ = nullptr;
  DLPackManagedTensorAllocator allocator_ = nullptr;
};

PyObject* decline() {
  if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0) return nullptr;  // such as Ctrl-C
  PyErr_Clear();
  return PyBool_FromLong(0);
}

/// Only a failure is raised. A refusal is left to the caller's other way, which knows the arguments' names and types.
PyObject* decline_or_raise(const ffi::Error& error) {
  const std::string kind = error.kind();
  if (kind != "RuntimeError" && kind != "MemoryError") return decline();
  PyErr_SetString(kind == "MemoryError" ? PyExc_MemoryError : PyExc_RuntimeError, error.message().c_str());
  return nullptr;
}

/// `self` is (the function's handle, `tvm_ffi.Object`, the function that owns the handle). Returns whether it has run.
PyObject* call(PyObject* self, PyObject* const* objects, std::ptrdiff_t count) try {
  void* const function = PyLong_AsVoidPtr(PyTuple_GetItem(self, 0));
  BorrowedArguments arguments(PyTuple_GetItem(self, 1));
  if (!arguments.read({objects, objects + count})) return decline();
  const FrameworkScope scope(arguments.framework(), arguments.device());
  ffi::Any result;
  void* const thread = PyEval_SaveThread();
  const int status = TVMFFIFunctionCall(function, reinterpret_cast<TVMFFIAny*>(arguments.values().data()),
                                        static_cast<int>(count), reinterpret_cast<TVMFFIAny*>(&result));
  PyEval_RestoreThread(thread);
  TVM_FFI_CHECK_SAFE_CALL(status);
  return PyBool_FromLong(1);
} catch (const ffi::Error& error) {
  return decline_or_raise(error);
} catch (const std::exception&) {
  return decline();
}

}  // namespace

/// Returns `call` as a Python function.
extern "C" BLOCKSCALE_EXPORT PyObject* blockscale_bind_directly(PyObject* self) {
  static PyMethodDef method{"direct", call};
  return PyCFunction_NewEx(&method, self, nullptr);
}

}  // namespace blockscale::python
