#pragma once

#include <cstdint>

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

namespace qmill::cpu {

/// The instruction sets that kernels are compiled for. A processor that has one has those before
/// it.
enum class Isa : uint8_t {
  kPortable,  ///< Whatever the compiler targets, such as SSE2.
#if defined(__x86_64__)
  kAvx2,    ///< With FMA and F16C, which every processor with AVX2 has.
  kAvx512,  ///< With VNNI.
#elif defined(__aarch64__)
  kNeon,  ///< With dot products.
#endif
};

inline Isa best_isa() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return Isa::kAvx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Isa::kAvx2;
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) return Isa::kNeon;
#endif
  return Isa::kPortable;
}

}  // namespace qmill::cpu
