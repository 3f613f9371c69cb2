// The one place that chooses between the back ends.
//
// `on_gpu` is a generic lambda. A build for the CPU alone never instantiates it, and so needs no
// definition of what it calls.
#pragma once

#include "base/require.h"
#include "cuda/overlap.h"
#include "runtime/context_state.h"

namespace qmill {

/// Returns `with_cuda(0)`, or an empty `Result` in a build without CUDA.
template <class Result, class WithCuda>
Result if_built_with_cuda([[maybe_unused]] const WithCuda& with_cuda) {
  if constexpr (QMILL_HAS_CUDA) return with_cuda(0);
  return {};
}

/// Returns `on_cpu()` or `on_gpu(index)`. Throws `DeviceError` for a GPU in a build without CUDA.
template <class OnCpu, class OnGpu>
auto dispatch(Device device, const OnCpu& on_cpu, [[maybe_unused]] const OnGpu& on_gpu) {
  if (!device.is_cuda()) return on_cpu();
  if constexpr (QMILL_HAS_CUDA) {
    return on_gpu(device.index);
  } else {
    fail<DeviceError>("cannot use ", device, ": qmill was built for the CPU alone");
  }
}

/// Returns `on_cpu(cpu::ThreadPool&)` or `on_gpu(cuda::DeviceContext&)`.
template <class OnCpu, class OnGpu>
auto dispatch(const Context& ctx, const OnCpu& on_cpu, const OnGpu& on_gpu) {
  Context::State& state = ctx.state();
  return dispatch(
      state.device, [&] { return on_cpu(*state.pool); },
      [&](auto) {
        state.cuda->overlap().begin_op();
        return on_gpu(*state.cuda);
      });
}

}  // namespace qmill
