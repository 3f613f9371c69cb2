#include "cuda/device_context.h"

#include <cuda.h>

#include <algorithm>

#include "cuda/capture.h"
#include "cuda/check.h"
#include "cuda/counters.h"
#include "cuda/driver.h"
#include "cuda/overlap.h"

namespace qmill::cuda {
namespace {

/// Never launched: its attributes tell which of the built architectures the driver picks.
__global__ void probe() {}

int attribute(cudaDeviceAttr name, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, index), "query the GPU");
  return value;
}

DeviceInfo describe(int index) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, index);
  cudaFuncAttributes built{};
  if (const cudaError_t status = cudaFuncGetAttributes(&built, probe); status != cudaSuccess) {
    cudaGetLastError();
    fail<DeviceError>("this build of qmill cannot run on cuda:", index, " (compute capability ",
                      major, ".", attribute(cudaDevAttrComputeCapabilityMinor, index),
                      "): ", cudaGetErrorString(status));
  }
  DeviceInfo info{.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, index),
                  .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
                  .hopper = built.ptxVersion == 90,
                  .dependent_launch = built.ptxVersion >= 90,
                  .turing = built.ptxVersion < 80};
  // Code for an older generation keeps to that generation's limits, so any GPU can test it.
  if (built.ptxVersion / 10 < major) {
    info.shared_bytes = std::min(info.shared_bytes, info.turing ? DeviceInfo::kTuringSharedBytes
                                                                : DeviceInfo::kAmpereSharedBytes);
  }
  return info;
}

/// A new thread has no current CUDA context. The runtime API creates one on demand, but the driver
/// API does not.
bool thread_has_context() {
  static const auto get_current = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  return get_current(&context) == CUDA_SUCCESS && context != nullptr;
}

}  // namespace

DeviceGuard::DeviceGuard(int index) : index_(index) {
  check(cudaGetDevice(&previous_), "find the current GPU");
  if (previous_ != index_ || !thread_has_context()) check(cudaSetDevice(index_), "select the GPU");
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != index_) cudaSetDevice(previous_);
}

DeviceContext::DeviceContext(int index)
    : index_(index), counters_(std::make_unique<Counters>(index)) {
  const DeviceGuard guard(index);
  const RelaxedCapture relaxed;
  info_ = describe(index);
  overlap_ = std::make_unique<Overlap>(info_);
  set_stream(nullptr);
}

DeviceContext::~DeviceContext() = default;

void DeviceContext::set_stream(void* stream) {
  counters_->add_stream(stream);
  stream_ = stream;
}

uint32_t* DeviceContext::counters() const { return counters_->of(stream_); }

}  // namespace qmill::cuda
