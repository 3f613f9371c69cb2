// The CUDA runtime's services behind runtime/runtime.h. Streams, events and graphs are CUDA's
// handles.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/device_context.h"

namespace qmill::cuda {

/// Null if the GPU has too little memory.
void* allocate(int device, size_t bytes);
void release(void* memory);
void* allocate_pinned(int device, size_t bytes);
void release_pinned(void* memory);
size_t free_memory(int device);

void copy_bytes(const DeviceContext& ctx, void* destination, const void* source, size_t bytes);
void copy_rows(const DeviceContext& ctx, void* destination, size_t destination_pitch,
               const void* source, size_t source_pitch, size_t row_bytes, size_t rows);
void await_host(const DeviceContext& ctx, uint32_t* flag);
void fill_bytes(const DeviceContext& ctx, void* destination, uint8_t value, size_t bytes);
void synchronize(const DeviceContext& ctx);

void* create_stream(int device);
void destroy_stream(void* stream);

void* create_event(int device, bool sleeps);
void destroy_event(void* event);
void record_event(const DeviceContext& ctx, void* event);
void wait_for_event(void* event);
void enqueue_wait(const DeviceContext& ctx, void* event);

bool is_capturing(const DeviceContext& ctx);
void begin_capture(const DeviceContext& ctx);
/// A stream is unusable until one of these two has ended its capture.
void* end_capture(const DeviceContext& ctx);
void abandon_capture(void* stream);
void destroy_graph(void* graph);
void launch_graph(const DeviceContext& ctx, void* graph);

}  // namespace qmill::cuda
