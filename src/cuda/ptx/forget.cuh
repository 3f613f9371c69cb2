#pragma once

namespace qmill::ptx {

/// Makes the compiler forget where a 32-bit `value` came from. What a loop derives from it is then
/// computed there, instead of occupying registers from before the loop on.
template <class T>
__device__ inline void forget(T& value) {
  asm volatile("" : "+r"(value));
}

}  // namespace qmill::ptx
