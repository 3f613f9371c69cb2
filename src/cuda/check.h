#pragma once

#include <cuda_runtime_api.h>

#include "base/require.h"

namespace qmill::cuda {

/// Throws if `status` is an error. `action` completes "could not ...".
inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so no later call should find it pending.
  if (status == cudaErrorMemoryAllocation) {
    fail<OutOfMemory>("could not ", action, ": out of memory");
  }
  fail<DeviceError>("could not ", action, ": ", cudaGetErrorString(status));
}

}  // namespace qmill::cuda
