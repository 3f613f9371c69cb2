// Memory, streams, events and graphs, with one interface for both back ends. These are not ops:
// they may allocate and wait. On the CPU all work has finished when its call returns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <utility>

#include "qmill/context.h"
#include "qmill/tensor.h"

namespace qmill {

/// A resource of a back end, with the function that releases it.
using Handle = std::unique_ptr<void, std::function<void(void*)>>;

/// Uninitialized memory, aligned to `kAlignment`. On the CPU, untouched pages cost nothing.
class Buffer {
 public:
  static constexpr size_t kAlignment = 256;

  Buffer() = default;
  /// Throws `OutOfMemory`.
  Buffer(Device device, size_t bytes);

  /// Host memory that any GPU copies without waiting, and that kernels can address.
  static Buffer pinned(Device device, size_t bytes);

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(memory_.get());
  }
  size_t bytes() const { return bytes_; }
  Device device() const { return device_; }

  /// The buffer's first bytes as a contiguous tensor, which must fit.
  TensorView view(DType dtype, std::initializer_list<int64_t> shape) const;
  Workspace workspace() const { return {data(), bytes_}; }

 private:
  Handle memory_;
  size_t bytes_ = 0;
  Device device_;
};

/// Enqueues a copy within or between the host and the context's device. A host source that is not
/// pinned may be reused at once; a host destination is valid after `synchronize`.
void copy_bytes(Context& ctx, void* destination, const void* source, size_t bytes);

/// Likewise between two tensors of one shape and type, with one or two axes. The last is
/// contiguous.
void copy_rows(Context& ctx, const TensorView& destination, const TensorView& source);

/// Makes a GPU's stream set `flag`, which is pinned memory, and then wait until the host has
/// cleared it. The host sees all that the stream did before, and no kernel runs meanwhile.
void await_host(Context& ctx, uint32_t* flag);

/// Whether what is enqueued now goes into a GPU's graph.
bool is_recording(Context& ctx);

/// Enqueues setting each of `bytes` bytes on the context's device to `value`.
void fill_bytes(Context& ctx, void* destination, uint8_t value, size_t bytes);

/// Waits for all that the context has enqueued.
void synchronize(Context& ctx);

/// The bytes that could be allocated on `device` now.
size_t free_memory(Device device);

/// A stream that does not wait for the default one. Give `handle()` to `Context::set_stream`.
class Stream {
 public:
  explicit Stream(Device device);

  /// Null on the CPU.
  void* handle() const { return stream_.get(); }

 private:
  Handle stream_;
};

/// A point in a context's work.
class Event {
 public:
  /// A thread that sleeps in `wait` wakes later, but leaves its core to others.
  enum class Waiting : uint8_t { kAwake, kAsleep };

  explicit Event(Device device, Waiting waiting = Waiting::kAwake);

  void record(Context& ctx);
  /// Waits for the work before the last `record`.
  void wait() const;
  /// Makes the context's later work wait for it, where the host need not. That may be another
  /// GPU's.
  void hold_up(Context& ctx) const;

 private:
  Device device_;
  Handle event_;
};

/// Ops recorded once and enqueued many times, with the same arguments.
class Graph {
 public:
  /// Records what is enqueued on a GPU's context, from now until `finish`.
  class Recorder {
   public:
    explicit Recorder(Context& ctx);
    Recorder(const Recorder&) = delete;
    Recorder& operator=(const Recorder&) = delete;
    /// Without `finish`, it drops what was recorded.
    ~Recorder();

    Graph finish();

   private:
    Context* ctx_;  ///< Null after `finish`.
  };

  /// Records what `enqueue` puts on `ctx`, without running it. A GPU context needs a stream other
  /// than the default one. The CPU calls `enqueue` at each replay, so what it refers to must live.
  Graph(Context& ctx, std::function<void()> enqueue);

  void replay(Context& ctx) const;

 private:
  explicit Graph(Handle graph) : graph_(std::move(graph)) {}

  Handle graph_;
  std::function<void()> enqueue_;
};

}  // namespace qmill
