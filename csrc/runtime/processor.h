// Which builds of the kernels this processor can run.
#pragma once

#include <vector>

#include "kernels.h"
#include "runtime/system.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace blockdraft {

#if defined(__x86_64__)
// Not every compiler that can build for the newer features can ask for them by name.
inline auto features(unsigned subleaf) {
  struct {
    unsigned eax, ebx, ecx, edx;
  } bits{};
  __get_cpuid_count(7, subleaf, &bits.eax, &bits.ebx, &bits.ecx, &bits.edx);
  return bits;
}
#endif

// Fastest first.
inline std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#if defined(BLOCKDRAFT_HAS_AMX)
  if (__builtin_cpu_supports("avx512vnni") && features(0).edx >> 25 & 1 && enable_amx()) {
    supported.push_back(&kAmxKernels);
  }
#endif
#if defined(BLOCKDRAFT_HAS_AVX512)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) {
    supported.push_back(&kAvx512Kernels);
  }
#endif
#if defined(BLOCKDRAFT_HAS_AVX512BW)
  if (__builtin_cpu_supports("avx512bw")) supported.push_back(&kAvx512BwKernels);
#endif
#if defined(BLOCKDRAFT_HAS_AVXVNNI)
  if (__builtin_cpu_supports("avx2") && features(1).eax >> 4 & 1) {
    supported.push_back(&kAvxVnniKernels);
  }
#endif
#if defined(BLOCKDRAFT_HAS_AVX2)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    supported.push_back(&kAvx2Kernels);
  }
#endif
#if defined(BLOCKDRAFT_HAS_I8MM)
  if (arm_features().dot && arm_features().i8mm) supported.push_back(&kI8mmKernels);
#endif
#if defined(BLOCKDRAFT_HAS_NEON)
  if (arm_features().dot) supported.push_back(&kNeonKernels);
#endif
  supported.push_back(&kPortableKernels);
  return supported;
}

}  // namespace blockdraft
