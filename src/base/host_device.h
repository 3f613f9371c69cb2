#pragma once

/// Marks a function that both back ends call and that cannot be `constexpr`.
#ifdef __CUDACC__
#define QMILL_HOST_DEVICE __host__ __device__
#else
#define QMILL_HOST_DEVICE
#endif

namespace qmill {

/// On a GPU, to two units in the last place and without the call that an exact division may make.
/// `divisor` is below 2^126.
QMILL_HOST_DEVICE inline float fast_divide(float dividend, float divisor) {
#ifdef __CUDA_ARCH__
  return __fdividef(dividend, divisor);
#else
  return dividend / divisor;
#endif
}

}  // namespace qmill
