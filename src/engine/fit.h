// Chooses the devices that a model lies on: as few GPUs as hold it, and the host for the rest.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "engine/drafters/source.h"
#include "engine/memory_plan.h"
#include "io/checkpoint.h"

namespace qmill::engine {

/// The devices that there are.
struct Machine {
  /// Throws `DeviceError` for a device that cannot be used.
  std::function<size_t(Device)> free_bytes;
  std::vector<Device> visible{};  ///< Those that a model may take without being told to.

  /// This machine, for a model that starts on `device`. `threads` is as in `ModelOptions`.
  static Machine around(Device device, int threads);
};

/// Checks the options and the whole checkpoint, and sizes the model without loading it. Throws
/// `OutOfMemory` if it does not fit, even with the help of other GPUs and the host.
MemoryPlan plan_memory(const io::Checkpoint& checkpoint, const ModelOptions& options,
                       const Machine& machine, Driver driver = Driver::kCaller,
                       const DraftSource& draft = {});

}  // namespace qmill::engine
