#include "qmill/context.h"

#include "base/require.h"
#include "cuda/driver.h"
#include "cuda/overlap.h"
#include "runtime/context_state.h"

namespace qmill {

int cuda_device_count() {
  if constexpr (kHasCuda) return cuda::device_count();
  return 0;
}

std::string cuda_driver_problem() {
  if constexpr (kHasCuda) {
    if (cuda::has_gpu_or_driver()) return cuda::driver_problem();
  }
  return {};
}

cpu::ThreadPool& Context::State::host_pool() {
  if (!pool) pool = std::make_unique<cpu::ThreadPool>(0);
  return *pool;
}

Context::Context(Device device, int threads) : state_(std::make_unique<State>()) {
  require(threads >= 0, "Context: threads is ", threads, ", and must not be negative");
  state_->device = device;
  if (!device.is_cuda()) {
    state_->pool = std::make_unique<cpu::ThreadPool>(threads);
    return;
  }
  require<DeviceError>(kHasCuda, "cannot use ", device, ": qmill was built for the CPU alone");
  if constexpr (kHasCuda) {
    const std::string problem = cuda::driver_problem();
    require<DeviceError>(problem.empty(), "cannot use ", device, ": ", problem);
  }
  const int count = cuda_device_count();
  require<DeviceError>(device.index >= 0 && device.index < count, "cannot use ", device, ": found ",
                       count, count == 1 ? " GPU" : " GPUs");
  if constexpr (kHasCuda) state_->cuda = std::make_shared<cuda::DeviceContext>(device.index);
}

Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

Device Context::device() const { return state_->device; }

void Context::set_stream(void* stream) {
  require(state_->cuda || stream == nullptr, "set_stream: a CPU context has no stream");
  if constexpr (kHasCuda) {
    if (state_->cuda) state_->cuda->set_stream(stream);
  }
}

void* Context::stream() const { return state_->cuda ? state_->cuda->stream() : nullptr; }

void Context::promise_constant_weights() {
  if (state_->cuda) state_->cuda->overlap().promise_constant_weights();
}

}  // namespace qmill
