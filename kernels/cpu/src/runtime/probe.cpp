// The module `_probe`, which any processor can load. It names the instruction sets that this one has, fastest first.
#include <Python.h>

#include "runtime/present_isas.h"

namespace {

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_probe", nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__probe() {
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddStringConstant(module, "isas", present_isas()) < 0) Py_CLEAR(module);
  return module;
}
