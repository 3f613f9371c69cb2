#pragma once

namespace qmill::ptx {

/// Makes the compiler forget where a `value` of 32 or 64 bits came from. It is then computed before
/// this point, and what is derived from it after.
template <class T>
__device__ inline void forget(T& value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
}

}  // namespace qmill::ptx
