// The instruction sets that this processor has, fastest first. The build asks this too.
#pragma once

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

}  // namespace
