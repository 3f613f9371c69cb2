#pragma once

#include <memory>

#include "cpu/thread_pool.h"
#include "cuda/device_context.h"
#include "qmill/context.h"

namespace qmill {

struct Context::State {
  Device device;
  /// On a GPU this serves packing alone, and `host_pool` starts it on first use.
  std::unique_ptr<cpu::ThreadPool> pool;
  /// Null on the CPU. A `shared_ptr` needs the destructor only where the object is made.
  std::shared_ptr<cuda::DeviceContext> cuda;

  cpu::ThreadPool& host_pool();
};

}  // namespace qmill
