#include "cuda/device_context.h"

#include <algorithm>

#include "cuda/check.h"

namespace qmill::cuda {
namespace {

/// The shared memory of a block on the smallest GPUs that sm_80 code serves.
constexpr int kPortableSharedBytes = 99 * 1024;

/// Never launched: its attributes tell which of the built architectures the driver picks.
__global__ void probe() {}

/// Lets this thread allocate and synchronize without breaking a capture in progress.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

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
                  .dependent_launch = built.ptxVersion >= 90};
  // Code for an older generation keeps to that generation's limits, so any GPU can test it.
  if (built.ptxVersion / 10 < major) {
    info.shared_bytes = std::min(info.shared_bytes, kPortableSharedBytes);
  }
  return info;
}

}  // namespace

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

DeviceGuard::DeviceGuard(int index) : index_(index) {
  check(cudaGetDevice(&previous_), "find the current GPU");
  if (previous_ != index_) check(cudaSetDevice(index_), "select the GPU");
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != index_) cudaSetDevice(previous_);
}

DeviceContext::DeviceContext(int index) : index_(index) {
  const DeviceGuard guard(index);
  const RelaxedCapture relaxed;
  info_ = describe(index);
  constexpr size_t kBytes = kCounters * sizeof(uint32_t);
  check(cudaMalloc(&counters_, kBytes), "allocate a context on the GPU");
  // The default stream may not be touched during a capture, so clear on a stream of our own.
  cudaStream_t side = nullptr;
  cudaError_t status = cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
  if (status == cudaSuccess) {
    status = cudaMemsetAsync(counters_, 0, kBytes, side);
    if (status == cudaSuccess) status = cudaStreamSynchronize(side);
    cudaStreamDestroy(side);
  }
  if (status != cudaSuccess) cudaFree(counters_);
  check(status, "set up a context on the GPU");
}

DeviceContext::~DeviceContext() {
  const RelaxedCapture relaxed;
  cudaFree(counters_);
}

}  // namespace qmill::cuda
