#pragma once

/// Marks a function that both back ends call and that cannot be `constexpr`.
#ifdef __CUDACC__
#define QMILL_HOST_DEVICE __host__ __device__
#else
#define QMILL_HOST_DEVICE
#endif
