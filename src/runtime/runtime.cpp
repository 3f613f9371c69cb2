#include "runtime/runtime.h"

#include <cstdlib>
#include <cstring>
#include <utility>

#include "base/host_memory.h"
#include "base/integer.h"
#include "base/require.h"
#include "cuda/runtime.h"
#include "runtime/dispatch.h"

namespace qmill {

Buffer::Buffer(Device device, size_t bytes) : bytes_(bytes), device_(device) {
  if (bytes == 0) return;
  memory_ = dispatch(
      device,
      [&] {
        if (bytes > PTRDIFF_MAX) return Handle();
        return Handle(std::aligned_alloc(kAlignment, round_up(bytes, kAlignment)), std::free);
      },
      [&](auto index) { return Handle(cuda::allocate(index, bytes), cuda::release); });
  require<OutOfMemory>(memory_ != nullptr, "could not allocate ", bytes, " bytes on ", device);
}

Buffer Buffer::pinned(Device device, size_t bytes) {
  if (bytes == 0) return {};
  return dispatch(
      device, [&] { return Buffer(Device::cpu(), bytes); },
      [&](auto index) {
        Buffer buffer;
        buffer.memory_ = Handle(cuda::allocate_pinned(index, bytes), cuda::release_pinned);
        buffer.bytes_ = bytes;
        return buffer;
      });
}

TensorView Buffer::view(DType dtype, std::initializer_list<int64_t> shape) const {
  const TensorView result = TensorView::contiguous(data(), dtype, device_, shape);
  require(static_cast<size_t>(result.elements()) * size_of(dtype) <= bytes_, result,
          " does not fit a buffer of ", bytes_, " bytes");
  return result;
}

void copy_bytes(Context& ctx, void* destination, const void* source, size_t bytes) {
  if (bytes == 0) return;
  dispatch(
      ctx, [&](auto&) { std::memcpy(destination, source, bytes); },
      [&](auto& gpu) { cuda::copy_bytes(gpu, destination, source, bytes); });
}

void copy_rows(Context& ctx, const TensorView& destination, const TensorView& source) {
  const size_t size = size_of(source.dtype), bytes = source.shape[source.rank - 1] * size;
  const int64_t rows = source.rank == 1 ? 1 : source.shape[0];
  const size_t to_pitch = destination.strides[0] * size, from_pitch = source.strides[0] * size;
  if (rows <= 1 || (to_pitch == bytes && from_pitch == bytes))
    return copy_bytes(ctx, destination.data, source.data, rows * bytes);
  auto* const to = static_cast<std::byte*>(destination.data);
  const auto* const from = static_cast<const std::byte*>(source.data);
  dispatch(
      ctx,
      [&](auto&) {
        for (int64_t row = 0; row < rows; ++row)
          std::memcpy(to + row * to_pitch, from + row * from_pitch, bytes);
      },
      [&](auto& gpu) { cuda::copy_rows(gpu, to, to_pitch, from, from_pitch, bytes, rows); });
}

void await_host(Context& ctx, uint32_t* flag) {
  dispatch(
      ctx, [](auto&) { fail("the CPU cannot wait for itself"); },
      [&](auto& gpu) { cuda::await_host(gpu, flag); });
}

bool is_recording(Context& ctx) {
  return dispatch(
      ctx, [](auto&) { return false; }, [](auto& gpu) { return cuda::is_capturing(gpu); });
}

void fill_bytes(Context& ctx, void* destination, uint8_t value, size_t bytes) {
  if (bytes == 0) return;
  dispatch(
      ctx, [&](auto&) { std::memset(destination, value, bytes); },
      [&](auto& gpu) { cuda::fill_bytes(gpu, destination, value, bytes); });
}

void synchronize(Context& ctx) {
  dispatch(
      ctx, [](auto&) {}, [](auto& gpu) { cuda::synchronize(gpu); });
}

size_t free_memory(Device device) {
  return dispatch(
      device, [] { return free_host_memory(); },
      [](auto index) { return cuda::free_memory(index); });
}

Stream::Stream(Device device)
    : stream_(dispatch(
          device, [] { return Handle(); },
          [](auto index) { return Handle(cuda::create_stream(index), cuda::destroy_stream); })) {}

Event::Event(Device device, Waiting waiting)
    : device_(device),
      event_(dispatch(
          device, [] { return Handle(); },
          [&](auto index) {
            return Handle(cuda::create_event(index, waiting == Waiting::kAsleep),
                          cuda::destroy_event);
          })) {}

void Event::record(Context& ctx) {
  require(ctx.device().kind == device_.kind, "the event was not made for ", ctx.device());
  dispatch(
      ctx, [](auto&) {}, [&](auto& gpu) { cuda::record_event(gpu, event_.get()); });
}

void Event::wait() const {
  dispatch(
      device_, [] {}, [&](auto) { cuda::wait_for_event(event_.get()); });
}

void Event::hold_up(Context& ctx) const {
  dispatch(
      ctx, [](auto&) {}, [&](auto& gpu) { cuda::enqueue_wait(gpu, event_.get()); });
}

Graph::Recorder::Recorder(Context& ctx) : ctx_(&ctx) {
  require(ctx.stream() != nullptr, "the default stream cannot be captured into a graph");
  dispatch(
      ctx, [](auto&) {}, [](auto& gpu) { cuda::begin_capture(gpu); });
}

Graph::Recorder::~Recorder() {
  if (ctx_ == nullptr) return;
  if_built_with_cuda<bool>([&](auto) {
    cuda::abandon_capture(ctx_->stream());
    return true;
  });
}

Graph Graph::Recorder::finish() {
  return Graph(dispatch(
      *std::exchange(ctx_, nullptr), [](auto&) { return Handle(); },
      [](auto& gpu) { return Handle(cuda::end_capture(gpu), cuda::destroy_graph); }));
}

Graph::Graph(Context& ctx, std::function<void()> enqueue) {
  if (!ctx.device().is_cuda()) {
    enqueue_ = std::move(enqueue);
    return;
  }
  Recorder recorder(ctx);
  enqueue();
  *this = recorder.finish();
}

void Graph::replay(Context& ctx) const {
  require(ctx.device().is_cuda() == (graph_ != nullptr), "the graph was not made for ",
          ctx.device());
  dispatch(
      ctx, [&](auto&) { enqueue_(); }, [&](auto& gpu) { cuda::launch_graph(gpu, graph_.get()); });
}

}  // namespace qmill
