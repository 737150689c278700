// The little of CPython's stable ABI that a direct call uses. With it declared here a build needs no Python headers,
// and one binary serves every version from 3.10 on.
#pragma once

#include <cstddef>
#include <memory>

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CPython's
extern "C" {
struct PyObject;

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, std::ptrdiff_t count);
  int flags = 0x80;  ///< METH_FASTCALL, which says that the function has this form.
  const char* doc = nullptr;
};

extern PyObject _Py_NoneStruct, _Py_FalseStruct, _Py_TrueStruct, PyLong_Type, PyFloat_Type, PyUnicode_Type;
extern PyObject *PyExc_Exception, *PyExc_MemoryError, *PyExc_RuntimeError;

void Py_DecRef(PyObject* object);
PyObject* PyBool_FromLong(long value);
void* PyCapsule_GetPointer(PyObject* capsule, const char* name);
PyObject* PyCFunction_NewEx(PyMethodDef* method, PyObject* self, PyObject* module);
void PyErr_Clear();
int PyErr_ExceptionMatches(PyObject* type);
PyObject* PyErr_Occurred();
void PyErr_SetString(PyObject* type, const char* message);
void PyEval_RestoreThread(void* thread);
void* PyEval_SaveThread();
double PyFloat_AsDouble(PyObject* number);
long long PyLong_AsLongLong(PyObject* number);
void* PyLong_AsVoidPtr(PyObject* number);
PyObject* PyObject_GetAttr(PyObject* object, PyObject* name);
int PyObject_IsTrue(PyObject* object);
PyObject* PyObject_Type(PyObject* object);
/// Stable from 3.12, and the same before.
PyObject* PyObject_VectorcallMethod(PyObject* name, PyObject* const* arguments, std::size_t count, PyObject* keywords);
PyObject* PyTuple_GetItem(PyObject* tuple, std::ptrdiff_t index);
int PyType_IsSubtype(PyObject* type, PyObject* base);
const char* PyUnicode_AsUTF8AndSize(PyObject* text, std::ptrdiff_t* size);
PyObject* PyUnicode_InternFromString(const char* text);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace blockscale::python {

struct DropReference {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};

/// What CPython returns as a new reference. Null if it has raised an exception.
using Reference = std::unique_ptr<PyObject, DropReference>;

}  // namespace blockscale::python
