#include "cuda/driver.h"

#include <filesystem>
#include <fstream>
#include <string>

#include "cuda/check.h"
#include "cuda/device_context.h"

namespace qmill::cuda {
namespace {

/// The newest CUDA that the driver supports, as 1000 * major + 10 * minor. 0 without a driver.
int driver_version() {
  int version = 0;
  if (cudaDriverGetVersion(&version) != cudaSuccess) cudaGetLastError();
  return version;
}

/// A driver serves every toolkit of its major version.
std::string needed_driver() {
  constexpr int kMajor = CUDART_VERSION / 1000;
  const char* const release = kMajor == 12   ? " (release 525 or later)"
                              : kMajor == 13 ? " (release 580 or later)"
                                             : "";
  return concat("this build of qmill needs one for CUDA ", kMajor, release);
}

std::string first_word(const std::filesystem::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

}  // namespace

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

std::string driver_problem() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return {};
  cudaGetLastError();
  if (status == cudaErrorNoDevice) return {};
  const int version = driver_version();
  if (version == 0 || status == cudaErrorStubLibrary)
    return "found no NVIDIA driver (libcuda.so.1), and " + needed_driver();
  if (status == cudaErrorInsufficientDriver) {
    return concat("the NVIDIA driver is too old: it supports CUDA ", version / 1000, ".",
                  version % 1000 / 10, ", and ", needed_driver());
  }
  return concat("the NVIDIA driver did not start: ", cudaGetErrorString(status));
}

bool has_gpu_or_driver() {
  if (driver_version() > 0) return true;
  std::error_code no_bus;
  for (const auto& device : std::filesystem::directory_iterator("/sys/bus/pci/devices", no_bus)) {
    const bool nvidia = first_word(device.path() / "vendor") == "0x10de";
    if (nvidia && first_word(device.path() / "class").starts_with("0x03")) return true;  // Display.
  }
  return false;
}

void* driver_address(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
        "find a function of the driver");
  require<DeviceError>(function != nullptr, "the NVIDIA driver lacks ", name, ", and ",
                       needed_driver());
  return function;
}

}  // namespace qmill::cuda
