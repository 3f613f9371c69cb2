#pragma once

namespace qmill {

/// What a plan needs to know of a GPU.
struct DeviceInfo {
  int multiprocessors = 0;
  int shared_bytes = 0;  ///< The most shared memory that one block may have.
  /// Whether the kernels that run on it were built for sm_90a, with wgmma, TMA and clusters.
  bool hopper = false;
  /// Whether a kernel may start before the one before it ends (programmatic dependent launch).
  bool dependent_launch = false;

  /// The shared memory of a block that leaves room for exactly one more. Each pays 1 KB besides.
  constexpr int half_shared_bytes() const { return (shared_bytes - 1024) / 2; }
};

}  // namespace qmill
