#include "borrowed.hpp"

#include "held_view.hpp"

namespace blockscale::python {
namespace {

struct Names {
  PyObject* handle = PyUnicode_InternFromString("__chandle__");
  PyObject* exchange = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  PyObject* is_neg = PyUnicode_InternFromString("is_neg");
  PyObject* storage = PyUnicode_InternFromString("untyped_storage");
  PyObject* nbytes = PyUnicode_InternFromString("nbytes");
};

const Names& names() {
  static const Names interned;
  return interned;
}

Reference ask(PyObject* object, PyObject* method) {
  return Reference(PyObject_VectorcallMethod(method, &object, 1, nullptr));
}

const DLPackExchangeAPI* framework_of(PyObject* type) {
  const Reference capsule(PyObject_GetAttr(type, names().exchange));
  if (!capsule) return nullptr;
  return static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
}

/// A view of freed storage has its offset for an address, so PyTorch is asked only about one that could be an offset.
bool holds_values(PyObject* object, const DLTensor& tensor) {
  constexpr std::uintptr_t kPastAnyOffset = std::uintptr_t{1} << 44;  // no storage has 16 TB
  if (reinterpret_cast<std::uintptr_t>(tensor.data) >= kPastAnyOffset) return true;
  if (std::count(tensor.shape, tensor.shape + tensor.ndim, 0) != 0) return true;
  const Reference storage = ask(object, names().storage);
  const Reference bytes = storage ? ask(storage.get(), names().nbytes) : nullptr;
  return bytes && PyObject_IsTrue(bytes.get()) == 1;
}

}  // namespace

bool BorrowedArguments::read(std::span<PyObject* const> objects) {
  values_.reserve(objects.size());
  tensors_.reserve(objects.size());  // the values point into it
  return std::ranges::all_of(objects, [&](PyObject* object) { return add(object); });
}

bool BorrowedArguments::add(PyObject* object) {
  const auto keep = [&](auto value) {
    values_.emplace_back(value);
    return true;
  };
  if (object == &_Py_NoneStruct) return keep(nullptr);
  if (object == &_Py_FalseStruct || object == &_Py_TrueStruct) return keep(object == &_Py_TrueStruct);
  const Reference type(PyObject_Type(object));
  if (type.get() == &PyFloat_Type) return keep(PyFloat_AsDouble(object));
  if (type.get() == &PyLong_Type) return keep(PyLong_AsLongLong(object)) && PyErr_Occurred() == nullptr;
  if (type.get() == &PyUnicode_Type) {
    std::ptrdiff_t size = 0;
    const char* const text = PyUnicode_AsUTF8AndSize(object, &size);
    return text != nullptr && std::ssize(std::string_view(text)) == size && keep(text);
  }
  return PyType_IsSubtype(type.get(), ffi_object_) != 0 ? add_view(object) : add_tensor(object, type.get());
}

bool BorrowedArguments::add_view(PyObject* object) {
  const Reference handle = ask(object, names().handle);
  const auto* const pointee = static_cast<const ffi::Object*>(handle ? PyLong_AsVoidPtr(handle.get()) : nullptr);
  if (pointee == nullptr || !pointee->IsInstance<HeldView>()) return false;
  const auto* const view = static_cast<const HeldView*>(pointee);
  values_.emplace_back(view);
  return !view->is_stale();
}

bool BorrowedArguments::add_tensor(PyObject* object, PyObject* type) {
  if (type != tensor_type_) {
    const DLPackExchangeAPI* const framework = framework_of(type);
    if (framework == nullptr || (framework_ != nullptr && framework != framework_)) return false;
    framework_ = framework;
    tensor_type_ = type;
  }
  // Only PyTorch's tensors have this method. Sparse and nested ones cannot be described.
  if (ask(object, names().is_neg).get() != &_Py_FalseStruct) return false;
  DLTensor& tensor = tensors_.emplace_back();
  values_.emplace_back(&tensor);
  return framework_->dltensor_from_py_object_no_sync(object, &tensor) == 0 && holds_values(object, tensor);
}

}  // namespace blockscale::python
