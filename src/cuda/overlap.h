#pragma once

#include <cstdint>

#include "plan/device_info.h"

namespace qmill::cuda {

struct LaunchShape;

/// Decides which kernels start while the one before them still runs (programmatic dependent
/// launch). That follows from the new kernel's shape and from a record of the last launch.
class Overlap {
 public:
  explicit Overlap(const DeviceInfo& device) : device_(device) {}

  /// The caller promises that its own kernels write no weights, so that qmill's kernels may overlap
  /// with them too.
  void promise_constant_weights() { constant_weights_ = true; }

  /// Marks the start of an op. The caller may have enqueued other work since the last launch.
  void begin_op() { last_.in_this_op = false; }

  /// Whether the next kernel on `stream` is known to follow one that writes no weight. A kernel
  /// that starts early reads its weights at once, and unlike an op, the caller's kernels may write
  /// them.
  bool follows_an_op(void* stream) const;

  /// Whether a kernel for which `takes_halves` holds would have to wait for the previous kernel to
  /// end, although a kernel of another shape could start early.
  bool bars_halves(void* stream) const { return !last_.takes_halves && follows_an_op(stream); }

  bool allows(void* stream, const LaunchShape& shape) const;
  void record(void* stream, const LaunchShape& shape);

 private:
  struct Launch {
    bool in_this_op = false;
    bool takes_halves = true;
    /// The launch's stream capture and graph node. Only during a capture can one tell whether the
    /// caller has enqueued anything since.
    uint64_t capture = 0;
    const void* node = nullptr;
  };

  /// Whether `shape` has one block for each multiprocessor, with half of its shared memory.
  bool takes_halves(const LaunchShape& shape) const;

  DeviceInfo device_;
  bool constant_weights_ = false;
  Launch last_;
};

}  // namespace qmill::cuda
