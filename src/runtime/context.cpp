#include "qmill/context.h"

#include "base/require.h"
#include "cuda/driver.h"
#include "cuda/overlap.h"
#include "runtime/dispatch.h"

namespace qmill {

int cuda_device_count() {
  return if_built_with_cuda<int>([](auto) { return cuda::device_count(); });
}

std::string cuda_driver_problem() {
  return if_built_with_cuda<std::string>(
      [](auto) { return cuda::has_gpu_or_driver() ? cuda::driver_problem() : std::string(); });
}

cpu::ThreadPool& Context::State::host_pool() {
  if (!pool) pool = std::make_unique<cpu::ThreadPool>(0);
  return *pool;
}

Context::Context(Device device, int threads) : state_(std::make_unique<State>()) {
  require(threads >= 0, "Context: threads is ", threads, ", and must not be negative");
  state_->device = device;
  dispatch(
      device, [&] { state_->pool = std::make_unique<cpu::ThreadPool>(threads); },
      [&](auto index) {
        const std::string problem = cuda::driver_problem();
        require<DeviceError>(problem.empty(), "cannot use ", device, ": ", problem);
        const int count = cuda_device_count();
        require<DeviceError>(index >= 0 && index < count, "cannot use ", device, ": found ", count,
                             count == 1 ? " GPU" : " GPUs");
        state_->cuda = std::make_shared<cuda::DeviceContext>(index);
      });
}

Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

Device Context::device() const { return state_->device; }

void Context::set_stream(void* stream) {
  dispatch(
      *this, [&](auto&) { require(stream == nullptr, "set_stream: a CPU context has no stream"); },
      [&](auto& gpu) { gpu.set_stream(stream); });
}

void* Context::stream() const { return state_->cuda ? state_->cuda->stream() : nullptr; }

void Context::promise_constant_weights() {
  if (state_->cuda) state_->cuda->overlap().promise_constant_weights();
}

}  // namespace qmill
