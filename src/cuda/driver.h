// The NVIDIA driver, which is looked for at run time so that the library loads without one.
#pragma once

namespace qmill::cuda {

/// Whether the machine has an NVIDIA GPU or a driver for one, usable or not.
bool has_gpu_or_driver();

void* driver_address(const char* name);

/// A function of the driver's API, as CUDA 12.0 declares it.
template <class Function>
Function* driver_function(const char* name) {
  return reinterpret_cast<Function*>(driver_address(name));
}

}  // namespace qmill::cuda
