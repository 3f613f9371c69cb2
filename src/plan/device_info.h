#pragma once

namespace qmill {

/// What a plan needs to know of a GPU.
struct DeviceInfo {
  /// The most shared memory that a block has on Turing, and the least on any later GPU.
  static constexpr int kTuringSharedBytes = 64 * 1024;
  static constexpr int kAmpereSharedBytes = 99 * 1024;
  /// What a block that fills a multiprocessor leaves free, so that the kernel that prepares the
  /// next activations can start beside it.
  static constexpr int kSpareSharedBytes = 2048;

  int multiprocessors = 0;
  int shared_bytes = 0;  ///< The most shared memory that one block may have.
  /// Whether the kernels that run on it were built for sm_90a, with wgmma, TMA and clusters.
  bool hopper = false;
  /// Whether a kernel may start before the one before it ends (programmatic dependent launch).
  bool dependent_launch = false;
  /// Whether the kernels were built for sm_75. A copy to shared memory then stalls the warp that
  /// makes it, so more blocks or warps hide its latency, and more stages do not.
  bool turing = false;

  /// The shared memory of a block that leaves room for exactly one more block. CUDA reserves a
  /// further 1 KB for each block.
  constexpr int half_shared_bytes() const { return (shared_bytes - 1024) / 2; }
};

}  // namespace qmill
