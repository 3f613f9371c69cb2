#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "cuda/check.h"
#include "cuda/device_context.h"

namespace qmill::cuda {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;
  int cluster = 1;  ///< Blocks along x that form a cluster.
  /// For a kernel that streams through ordinary loads, which each hold a line of L1 in flight.
  bool prefer_l1 = false;
};

/// Enqueues `kernel(params)` on the context's stream.
///
/// The kernel may start while its predecessor runs. Every block must call `ptx::griddep_wait()`,
/// and before that may neither write global memory nor read what an earlier kernel writes.
template <class Params>
void launch(const DeviceContext& ctx, void (*kernel)(Params), const LaunchShape& shape,
            const std::type_identity_t<Params>& params) {
  const DeviceGuard guard(ctx.index());
  if (shape.shared_bytes > 0) {
    // Always the device's limit: the attribute is shared by every thread that launches `kernel`.
    cudaFuncAttributes built{};
    check(cudaFuncGetAttributes(&built, kernel), "load a kernel");
    const int limit = ctx.info().shared_bytes - static_cast<int>(built.sharedSizeBytes);
    if (built.maxDynamicSharedSizeBytes != limit) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
            "give a kernel its shared memory");
    }
  }

  cudaLaunchAttribute attributes[3] = {};
  unsigned count = 0;
  // Kernels share a multiprocessor only if they split its L1 and shared memory the same way.
  if (!shape.prefer_l1) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  if (ctx.info().dependent_launch) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = shape.grid,
                                  .blockDim = shape.block,
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(ctx.stream()),
                                  .attrs = attributes,
                                  .numAttrs = count};
  check(cudaLaunchKernelEx(&config, kernel, params), "launch a kernel");
}

}  // namespace qmill::cuda
