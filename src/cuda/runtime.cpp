#include "cuda/runtime.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <iterator>

#include "cuda/capture.h"
#include "cuda/check.h"
#include "cuda/driver.h"

namespace qmill::cuda {
namespace {

cudaStream_t stream_of(const DeviceContext& ctx) { return static_cast<cudaStream_t>(ctx.stream()); }

}  // namespace

void* allocate(int device, size_t bytes) {
  const DeviceGuard guard(device);
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  check(status, "allocate on the GPU");
  return memory;
}

void release(void* memory) { cudaFree(memory); }

void* allocate_pinned(int device, size_t bytes) {
  const DeviceGuard guard(device);
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable),
        "allocate pinned host memory");
  return memory;
}

void release_pinned(void* memory) { cudaFreeHost(memory); }

size_t free_memory(int device) {
  const DeviceGuard guard(device);
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "query the GPU's memory");
  return free;
}

void copy_bytes(const DeviceContext& ctx, void* destination, const void* source, size_t bytes) {
  const DeviceGuard guard(ctx.index());
  check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream_of(ctx)),
        "copy memory");
}

void copy_rows(const DeviceContext& ctx, void* destination, size_t destination_pitch,
               const void* source, size_t source_pitch, size_t row_bytes, size_t rows) {
  const DeviceGuard guard(ctx.index());
  check(cudaMemcpy2DAsync(destination, destination_pitch, source, source_pitch, row_bytes, rows,
                          cudaMemcpyDefault, stream_of(ctx)),
        "copy memory");
}

void await_host(const DeviceContext& ctx, uint32_t* flag) {
  static const auto enqueue = driver_function<decltype(cuStreamBatchMemOp)>("cuStreamBatchMemOp");
  const DeviceGuard guard(ctx.index());
  CUstreamBatchMemOpParams steps[2] = {};
  steps[0].writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
  steps[0].writeValue.address = reinterpret_cast<CUdeviceptr>(flag);
  steps[0].writeValue.value = 1;
  steps[1].waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
  steps[1].waitValue.address = reinterpret_cast<CUdeviceptr>(flag);
  steps[1].waitValue.flags = CU_STREAM_WAIT_VALUE_EQ;
  const CUresult status = enqueue(stream_of(ctx), std::size(steps), steps, 0);
  require<DeviceError>(status == CUDA_SUCCESS,
                       "could not make the GPU wait for the host: driver error ", status);
}

void fill_bytes(const DeviceContext& ctx, void* destination, uint8_t value, size_t bytes) {
  const DeviceGuard guard(ctx.index());
  check(cudaMemsetAsync(destination, value, bytes, stream_of(ctx)), "fill memory");
}

void synchronize(const DeviceContext& ctx) {
  const DeviceGuard guard(ctx.index());
  check(cudaStreamSynchronize(stream_of(ctx)), "finish the GPU's work");
}

void* create_stream(int device) {
  const DeviceGuard guard(device);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return stream;
}

void destroy_stream(void* stream) { cudaStreamDestroy(static_cast<cudaStream_t>(stream)); }

void* create_event(int device, bool sleeps) {
  const DeviceGuard guard(device);
  cudaEvent_t event = nullptr;
  const unsigned flags = cudaEventDisableTiming | (sleeps ? cudaEventBlockingSync : 0);
  check(cudaEventCreateWithFlags(&event, flags), "create an event");
  return event;
}

void destroy_event(void* event) { cudaEventDestroy(static_cast<cudaEvent_t>(event)); }

void record_event(const DeviceContext& ctx, void* event) {
  const DeviceGuard guard(ctx.index());
  check(cudaEventRecord(static_cast<cudaEvent_t>(event), stream_of(ctx)), "record an event");
}

void wait_for_event(void* event) {
  check(cudaEventSynchronize(static_cast<cudaEvent_t>(event)), "finish the GPU's work");
}

void enqueue_wait(const DeviceContext& ctx, void* event) {
  const DeviceGuard guard(ctx.index());
  check(cudaStreamWaitEvent(stream_of(ctx), static_cast<cudaEvent_t>(event)), "wait for an event");
}

bool is_capturing(const DeviceContext& ctx) { return capture_of(ctx.stream()).has_value(); }

void begin_capture(const DeviceContext& ctx) {
  const DeviceGuard guard(ctx.index());
  check(cudaStreamBeginCapture(stream_of(ctx), cudaStreamCaptureModeThreadLocal), "begin a graph");
}

void abandon_capture(void* stream) {
  cudaGraph_t graph = nullptr;
  if (cudaStreamEndCapture(static_cast<cudaStream_t>(stream), &graph) == cudaSuccess)
    cudaGraphDestroy(graph);
  cudaGetLastError();
}

void* end_capture(const DeviceContext& ctx) {
  const DeviceGuard guard(ctx.index());
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(stream_of(ctx), &graph), "capture a graph");
  cudaGraphExec_t executable = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&executable, graph, 0);
  cudaGraphDestroy(graph);
  check(status, "instantiate a graph");
  return executable;
}

void destroy_graph(void* graph) { cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph)); }

void launch_graph(const DeviceContext& ctx, void* graph) {
  const DeviceGuard guard(ctx.index());
  check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), stream_of(ctx)), "replay a graph");
}

}  // namespace qmill::cuda
