// The module `_probe`, which any processor can load. It names the instruction sets that this one has, fastest first.
#include <Python.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace {

#if defined(__x86_64__)
// Older compilers' __builtin_cpu_supports does not know avx512bf16.
bool has_bfloat16_products() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 5 & 1);
}
#endif

const char* present_isas() {
#if defined(__x86_64__)
  // These also ask whether the operating system saves the wide registers. Every processor with AVX2 has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi"))
    return "baseline";
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!avx512) return "avx2 baseline";
  if (!has_bfloat16_products()) return "avx512 avx2 baseline";
  // On Intel's cores they are reported to be slower than widening.
  return __builtin_cpu_is("amd") ? "avx512bf16 avx512 avx2 baseline" : "avx512 avx512bf16 avx2 baseline";
#elif defined(__aarch64__)
  return "neon baseline";
#else
  return "baseline";
#endif
}

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_probe", nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__probe() {
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddStringConstant(module, "isas", present_isas()) < 0) Py_CLEAR(module);
  return module;
}
