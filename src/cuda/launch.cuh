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

void launch_kernel(const DeviceContext& ctx, const void* kernel, const LaunchShape& shape,
                   const void* params);

/// Enqueues `kernel(params)` on the context's stream.
///
/// The kernel may start while its predecessor runs. Every block must call `ptx::griddep_wait()`,
/// and before that may neither write global memory nor read what an earlier kernel writes. It may
/// read weights (see `Overlap`) and draw a ticket.
template <class Params>
void launch(const DeviceContext& ctx, void (*kernel)(Params), const LaunchShape& shape,
            const std::type_identity_t<Params>& params) {
  launch_kernel(ctx, reinterpret_cast<const void*>(kernel), shape, &params);
}

}  // namespace qmill::cuda
