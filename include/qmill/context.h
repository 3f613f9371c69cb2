#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "qmill/tensor.h"

namespace qmill {

/// The number of GPUs that this build can use: 0 without a usable driver or without CUDA support.
int cuda_device_count();

/// If this machine has an NVIDIA GPU whose driver is missing, too old or broken: a line that says
/// so, and which driver this build needs. Otherwise empty. Show it when falling back to the CPU.
std::string cuda_driver_problem();

/// Scratch memory for one op call, on the op's device and aligned to 256 bytes. It may hold
/// garbage, and is free again for whatever is enqueued after the op.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

/// Where ops run: a GPU with a stream, or the CPU with a pool of threads.
///
/// On a GPU an op only enqueues kernels, so a CUDA graph can capture it. On the CPU it has finished
/// when it returns. Use a context from one thread at a time. Its streams, and the graphs captured
/// from it, may all run at once, and a graph may outlive it.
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

  /// Promises that no kernel on this context's streams writes a weight, a norm's weight or RoPE's
  /// tables. An op may then start to read those while any kernel before it still runs, which saves
  /// a microsecond or two. Without the promise it does so only in a graph, behind another op.
  void promise_constant_weights();

  /// The back end's state. Opaque outside the library.
  struct State;
  State& state() const { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

}  // namespace qmill
