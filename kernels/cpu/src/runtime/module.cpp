// The Python module of one instruction set. It reads tensors through their Python attributes, so it needs no torch
// header and one binary serves every version of torch and Python.
#include <Python.h>

#include <iterator>
#include <new>

#include "runtime/buffer.h"
#include "runtime/export.h"
#include "runtime/parallel.h"

namespace hmops {
namespace {

struct PythonError {};  // Python's own exception is already set

// Owns the result of a call into Python.
class Object {
 public:
  explicit Object(PyObject* object) : object_(object) {
    if (!object) throw PythonError();
  }
  Object(const Object&) = delete;
  ~Object() { Py_DECREF(object_); }
  operator PyObject*() const { return object_; }
  PyObject* keep() const { return Py_NewRef(object_); }

 private:
  PyObject* object_;
};

template <class T>
T checked(T value) {
  if (value == T(-1) && PyErr_Occurred()) throw PythonError();
  return value;
}

// In the order of DType.
constexpr const char* kDTypeNames[] = {"float32", "bfloat16", "float16", "int32", "int64", "bool", "uint8"};

struct {
  PyObject *dtypes[std::size(kDTypeNames)], *get_num_threads;
  PyObject *data_ptr, *dtype, *is_cpu, *shape, *stride;  // attribute names
} torch;

void import_torch() {
  const Object module(PyImport_ImportModule("torch"));
  const auto member = [&](const char* name) { return Object(PyObject_GetAttrString(module, name)).keep(); };
  const auto interned = [](const char* name) { return Object(PyUnicode_InternFromString(name)).keep(); };
  for (size_t i = 0; i < std::size(kDTypeNames); ++i) torch.dtypes[i] = member(kDTypeNames[i]);
  torch.get_num_threads = member("get_num_threads");
  torch.data_ptr = interned("data_ptr");
  torch.dtype = interned("dtype");
  torch.is_cpu = interned("is_cpu");
  torch.shape = interned("shape");
  torch.stride = interned("stride");
}

Tensor view_of(PyObject* object) {
  Tensor tensor;
  if (object == Py_None) return tensor;
  if (Object(PyObject_GetAttr(object, torch.is_cpu)) != Py_True) throw ValueError("expected a tensor on the cpu");

  const Object dtype(PyObject_GetAttr(object, torch.dtype));
  PyObject** known = std::find(std::begin(torch.dtypes), std::end(torch.dtypes), dtype);
  if (known == std::end(torch.dtypes)) throw ValueError("the cpu kernels do not take this dtype");
  tensor.dtype = static_cast<DType>(known - torch.dtypes);

  const Object shape(PyObject_GetAttr(object, torch.shape));
  const Object strides(PyObject_CallMethodObjArgs(object, torch.stride, nullptr));
  tensor.ndim = static_cast<int>(checked(PyTuple_Size(shape)));
  if (tensor.ndim > Tensor::kMaxDims) throw ValueError("the cpu kernels take at most 5 axes");
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    tensor.size[axis] = checked(PyLong_AsLongLong(PyTuple_GetItem(shape, axis)));
    tensor.stride[axis] = checked(PyLong_AsLongLong(PyTuple_GetItem(strides, axis)));
  }

  tensor.data = PyLong_AsVoidPtr(Object(PyObject_CallMethodObjArgs(object, torch.data_ptr, nullptr)));
  if (!tensor.data && tensor.numel() > 0) throw ValueError("a tensor's storage has been freed");
  return tensor;
}

class PythonCall final : public Call {
 public:
  explicit PythonCall(PyObject* const* args) : next_(args) {}
  ~PythonCall() {
    if (released_) PyEval_RestoreThread(released_);
  }

  void read(Tensor& value) override { value = view_of(*next_++); }
  void read(Output& value) override {
    read(static_cast<Tensor&>(value));
    if (value) outputs_.push_back(&value);
  }
  void read(Index& value) override { value = checked(PyLong_AsLongLong(*next_++)); }
  void read(bool& value) override { value = checked(PyObject_IsTrue(*next_++)); }
  void read(double& value) override { value = checked(PyFloat_AsDouble(*next_++)); }
  void read(float& value) override { value = static_cast<float>(checked(PyFloat_AsDouble(*next_++))); }
  void read(std::optional<float>& value) override {
    if (*next_ != Py_None) return read(value.emplace());
    ++next_;
  }
  void read(std::string& value) override {
    const char* text = PyUnicode_AsUTF8AndSize(*next_++, nullptr);
    if (!text) throw PythonError();
    value = text;
  }
  void release_gil() override {
    // Asking OpenMP would be wrong in a thread where torch has not yet applied its setting.
    max_workers = static_cast<int>(checked(PyLong_AsLong(Object(PyObject_CallNoArgs(torch.get_num_threads)))));
    released_ = PyEval_SaveThread();
    for (const Output* output : outputs_) {
      advise_huge_pages(output->data, output->numel() * item_size(output->dtype), max_workers);
    }
  }

 private:
  PyObject* const* next_;
  std::vector<const Output*> outputs_;
  PyThreadState* released_ = nullptr;
};

template <class Body>
PyObject* translating_errors(const Body& body) {
  try {
    return body();
  } catch (const PythonError&) {
  } catch (const ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyObject* call_kernel(PyObject* capsule, PyObject* const* args, Py_ssize_t count) {
  const Export& entry = *static_cast<const Export*>(PyCapsule_GetPointer(capsule, nullptr));
  if (count != entry.arity) {
    return PyErr_Format(PyExc_TypeError, "%s takes %d arguments, not %zd: is the build out of date?", entry.name,
                        static_cast<int>(entry.arity), count);
  }
  return translating_errors([&] {
    {
      PythonCall call(args);
      entry.invoke(entry, call);
    }
    return Py_NewRef(Py_None);
  });
}

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, HMOPS_MODULE, nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};

PyObject* create_module() {
  import_torch();
  const Object module(PyModule_Create(&definition));
  const auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_kernel));
  for (const Export* entry = Export::first; entry; entry = entry->next) {
    auto* method = new PyMethodDef{entry->name, function, METH_FASTCALL, nullptr};  // lives as long as the process
    const Object capsule(PyCapsule_New(const_cast<Export*>(entry), nullptr, nullptr));
    checked(PyModule_AddObjectRef(module, entry->name, Object(PyCFunction_NewEx(method, capsule, nullptr))));
  }
  return module.keep();
}

}  // namespace
}  // namespace hmops

PyMODINIT_FUNC HMOPS_INIT() { return hmops::translating_errors(hmops::create_module); }
