#pragma once

#include <cstddef>
#include <memory>

#include "qmill/tensor.h"

namespace qmill {

/// The number of GPUs that this build can use: 0 without a driver or without CUDA support.
int cuda_device_count();

/// Scratch memory for one op call, on the op's device and aligned to 256 bytes. It may hold
/// garbage, and is free again for whatever is enqueued after the op.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

/// Where ops run: a GPU with a stream, or the CPU with a pool of threads.
///
/// On a GPU an op only enqueues kernels, so a CUDA graph can capture it. On the CPU it has finished
/// when it returns. Ops of one context must not overlap: give each thread, and each stream that
/// runs at the same time as another, a context of its own.
class Context {
 public:
  /// `threads` counts on the CPU alone; 0 takes one for each core that the process may use.
  explicit Context(Device device, int threads = 0);
  Context(Context&&) noexcept;
  Context& operator=(Context&&) noexcept;
  ~Context();

  Device device() const;

  /// The `cudaStream_t` that later ops are enqueued on. It starts as the default stream.
  void set_stream(void* stream);
  void* stream() const;

  /// The back end's state. Opaque outside the library.
  struct State;
  State& state() const { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

}  // namespace qmill
