#pragma once

#include <memory>

#include "cpu/thread_pool.h"
#include "cuda/device_context.h"
#include "qmill/context.h"

namespace qmill {

/// Whether this build has the CUDA back end. Calls into it stand under `if constexpr (kHasCuda)`,
/// which spares a build without it their definitions.
inline constexpr bool kHasCuda = QMILL_HAS_CUDA;

struct Context::State {
  Device device;
  /// On a GPU this serves packing alone, and `host_pool` starts it on first use.
  std::unique_ptr<cpu::ThreadPool> pool;
  /// Null on the CPU. A `shared_ptr` needs the destructor only where the object is made.
  std::shared_ptr<cuda::DeviceContext> cuda;

  cpu::ThreadPool& host_pool();
};

}  // namespace qmill
