#include "runtime/runtime.h"

#include <cstdlib>
#include <cstring>
#include <utility>

#include "base/host_memory.h"
#include "base/integer.h"
#include "base/require.h"
#include "cuda/runtime.h"
#include "runtime/context_state.h"

namespace qmill {
namespace {

/// Whether `device` is a GPU, which this build must then be able to use.
bool on_gpu(Device device) {
  require<DeviceError>(kHasCuda || !device.is_cuda(), "cannot use ", device,
                       ": qmill was built for the CPU alone");
  return device.is_cuda();
}

}  // namespace

Buffer::Buffer(Device device, size_t bytes) : bytes_(bytes), device_(device) {
  if (bytes == 0) return;
  if (on_gpu(device)) {
    if constexpr (kHasCuda) memory_ = Handle(cuda::allocate(device.index, bytes), cuda::release);
  } else if (bytes <= PTRDIFF_MAX) {
    memory_ = Handle(std::aligned_alloc(kAlignment, round_up(bytes, kAlignment)), std::free);
  }
  require<OutOfMemory>(memory_ != nullptr, "could not allocate ", bytes, " bytes on ", device);
}

Buffer Buffer::pinned(Device device, size_t bytes) {
  if constexpr (kHasCuda) {
    if (device.is_cuda() && bytes > 0) {
      Buffer buffer;
      buffer.memory_ = Handle(cuda::allocate_pinned(device.index, bytes), cuda::release_pinned);
      buffer.bytes_ = bytes;
      return buffer;
    }
  }
  return {Device::cpu(), bytes};
}

TensorView Buffer::view(DType dtype, std::initializer_list<int64_t> shape) const {
  const TensorView result = TensorView::contiguous(data(), dtype, device_, shape);
  require(static_cast<size_t>(result.elements()) * size_of(dtype) <= bytes_, result,
          " does not fit a buffer of ", bytes_, " bytes");
  return result;
}

void copy_bytes(Context& ctx, void* destination, const void* source, size_t bytes) {
  if (bytes == 0) return;
  if (!ctx.device().is_cuda()) {
    std::memcpy(destination, source, bytes);
  } else if constexpr (kHasCuda) {
    cuda::copy_bytes(*ctx.state().cuda, destination, source, bytes);
  }
}

void fill_bytes(Context& ctx, void* destination, uint8_t value, size_t bytes) {
  if (bytes == 0) return;
  if (!ctx.device().is_cuda()) {
    std::memset(destination, value, bytes);
  } else if constexpr (kHasCuda) {
    cuda::fill_bytes(*ctx.state().cuda, destination, value, bytes);
  }
}

void synchronize(Context& ctx) {
  if (!ctx.device().is_cuda()) return;
  if constexpr (kHasCuda) cuda::synchronize(*ctx.state().cuda);
}

size_t free_memory(Device device) {
  if (on_gpu(device)) {
    if constexpr (kHasCuda) return cuda::free_memory(device.index);
  }
  return free_host_memory();
}

Stream::Stream(Device device) {
  if (!on_gpu(device)) return;
  if constexpr (kHasCuda) stream_ = Handle(cuda::create_stream(device.index), cuda::destroy_stream);
}

Event::Event(Device device, [[maybe_unused]] Timing timing) {
  if (!on_gpu(device)) return;
  if constexpr (kHasCuda) {
    event_ =
        Handle(cuda::create_event(device.index, timing == Timing::kTimed), cuda::destroy_event);
  }
}

void Event::record(Context& ctx) {
  require(ctx.device().is_cuda() == (event_ != nullptr), "the event was not made for ",
          ctx.device());
  if (!event_) {
    host_time_ = std::chrono::steady_clock::now();
  } else if constexpr (kHasCuda) {
    cuda::record_event(*ctx.state().cuda, event_.get());
  }
}

void Event::wait() const {
  if constexpr (kHasCuda) {
    if (event_) cuda::wait_for_event(event_.get());
  }
}

double Event::seconds_since(const Event& start) const {
  wait();
  if constexpr (kHasCuda) {
    if (event_) return cuda::seconds_between(start.event_.get(), event_.get());
  }
  return std::chrono::duration<double>(host_time_ - start.host_time_).count();
}

Graph::Graph(Context& ctx, std::function<void()> enqueue) {
  if (!ctx.device().is_cuda()) {
    enqueue_ = std::move(enqueue);
  } else if constexpr (kHasCuda) {
    require(ctx.stream() != nullptr, "the default stream cannot be captured into a graph");
    graph_ = Handle(cuda::capture_graph(*ctx.state().cuda, enqueue), cuda::destroy_graph);
  }
}

void Graph::replay(Context& ctx) const {
  require(ctx.device().is_cuda() == (graph_ != nullptr), "the graph was not made for ",
          ctx.device());
  if (!graph_) {
    enqueue_();
  } else if constexpr (kHasCuda) {
    cuda::launch_graph(*ctx.state().cuda, graph_.get());
  }
}

}  // namespace qmill
