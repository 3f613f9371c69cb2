// What CUDA tells of a stream that is being captured into a graph.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <optional>

#include "cuda/check.h"

namespace qmill::cuda {

struct Capture {
  unsigned long long id;  ///< Unique in the process.
  cudaGraph_t graph;
  /// What the stream's next node will follow. Null unless that is exactly one node.
  cudaGraphNode_t predecessor;
};

inline std::optional<Capture> capture_of(void* handle) {
  if (handle == nullptr) return {};  // The default stream cannot be captured.
  const auto stream = static_cast<cudaStream_t>(handle);
  cudaStreamCaptureStatus status{};
  Capture capture{};
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
#if CUDART_VERSION >= 13000
  const auto query = cudaStreamGetCaptureInfo;
#else
  const auto query = cudaStreamGetCaptureInfo_v3;
#endif
  check(query(stream, &status, &capture.id, &capture.graph, &nodes, &edges, &count),
        "query the stream");
  if (status != cudaStreamCaptureStatusActive) return {};
  if (count == 1) capture.predecessor = nodes[0];
  return capture;
}

/// Makes `graph` own `object`. CUDA calls `dispose` on it once the graph and its executable copies
/// are destroyed and have finished running. That call comes from a thread of CUDA's, so it may
/// neither call CUDA nor throw.
template <class T>
T* give_to_graph(cudaGraph_t graph, std::unique_ptr<T>& object, cudaHostFn_t dispose) {
  cudaUserObject_t owner = nullptr;
  check(cudaUserObjectCreate(&owner, object.get(), dispose, 1, cudaUserObjectNoDestructorSync),
        "give a graph a resource");
  T* const kept = object.release();
  const cudaError_t status = cudaGraphRetainUserObject(graph, owner);
  cudaUserObjectRelease(owner);
  check(status, "give a graph a resource");
  return kept;
}

/// Lets this thread allocate and synchronize without breaking a capture in progress.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace qmill::cuda
