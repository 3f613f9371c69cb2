#include "cuda/launch.cuh"

#include "cuda/overlap.h"

namespace qmill::cuda {

void launch_kernel(const DeviceContext& ctx, const void* kernel, const LaunchShape& shape,
                   const void* params) {
  const DeviceGuard guard(ctx.index());
  if (shape.shared_bytes > 0 && !ctx.ready_kernels().contains(kernel)) {
    // Always the device's limit: the attribute is shared by every thread that launches `kernel`.
    cudaFuncAttributes built{};
    check(cudaFuncGetAttributes(&built, kernel), "load a kernel");
    const int limit = ctx.info().shared_bytes - static_cast<int>(built.sharedSizeBytes);
    if (built.maxDynamicSharedSizeBytes != limit) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
            "give a kernel its shared memory");
    }
    ctx.ready_kernels().insert(kernel);
  }

  cudaLaunchAttribute attributes[3] = {};
  unsigned count = 0;
  // Kernels share a multiprocessor only if they split its L1 and shared memory the same way.
  if (!shape.prefer_l1) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  if (ctx.overlap().allows(ctx.stream(), shape)) {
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
  void* arguments[] = {const_cast<void*>(params)};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
  ctx.overlap().record(ctx.stream(), shape);
}

}  // namespace qmill::cuda
