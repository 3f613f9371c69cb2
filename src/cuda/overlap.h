#pragma once

#include <cstdint>

#include "plan/device_info.h"

namespace qmill::cuda {

struct LaunchShape;

/// Decides which kernels start while the one before them still runs (programmatic dependent
/// launch). Such a kernel reads its weights at once. No op writes weights, but the caller's kernels
/// may, so a kernel overlaps only one that is known to be an op's.
class Overlap {
 public:
  explicit Overlap(const DeviceInfo& device) : device_(device) {}

  /// From now on the caller's kernels are overlapped too.
  void promise_constant_weights() { constant_weights_ = true; }

  /// Says that the next launch belongs to the same op as the last, so nothing comes between them.
  void continue_op() { continues_op_ = true; }

  /// Whether the next kernel on `stream` is known to follow one that writes no weight.
  bool follows_an_op(void* stream) const;

  /// Called before each launch.
  bool allows(void* stream, const LaunchShape& shape);

  /// Called after it.
  void note_launch(void* stream);

 private:
  /// Only a capture tells what lies on a stream.
  bool follows_last_launch(void* stream) const;

  DeviceInfo device_;
  bool constant_weights_ = false;
  bool continues_op_ = false;
  bool last_took_halves_ = true;
  uint64_t last_capture_ = 0;
  const void* last_node_ = nullptr;  ///< The last launch, if that was captured.
};

}  // namespace qmill::cuda
