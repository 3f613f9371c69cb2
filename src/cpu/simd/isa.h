#pragma once

#include <cstdint>

namespace qmill::cpu {

/// The instruction sets that kernels are compiled for. A processor that has one has those before
/// it.
enum class Isa : uint8_t {
  kPortable,  ///< Whatever the compiler targets, such as SSE2.
#if defined(__x86_64__)
  kAvx2,    ///< With FMA and F16C, which every processor with AVX2 has.
  kAvx512,  ///< With VNNI.
  kAmx,     ///< With tile registers for 8-bit integers.
#elif defined(__aarch64__)
  kNeon,  ///< With dot products.
#endif
};

Isa best_isa();

}  // namespace qmill::cpu
