#pragma once

#include <cstdint>

namespace qmill::cpu {

/// The instruction sets that kernels are compiled for. A processor that has one has those before
/// it.
enum class Isa : uint8_t {
  kPortable,  ///< Whatever the compiler targets, such as SSE2 or NEON.
  kAvx2,      ///< With FMA and F16C, which every processor with AVX2 has.
};

inline Isa best_isa() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Isa::kAvx2;
#endif
  return Isa::kPortable;
}

}  // namespace qmill::cpu
