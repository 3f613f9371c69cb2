#pragma once

#include <cstdint>

#include "cuda/launch.cuh"

namespace qmill::cuda {

inline bool fits_between_products(const DeviceContext& ctx, int64_t blocks) {
  return ctx.info().dependent_launch && blocks <= ctx.info().multiprocessors;
}

/// The shape of a kernel between two products, with at least `blocks` blocks. The others must
/// wait for the kernel before them, and may then end.
///
/// A few blocks become one in half of every multiprocessor, like the products themselves, because
/// only then can the next product start to fetch its weights meanwhile (see `launch`).
inline LaunchShape between_products(const DeviceContext& ctx, int64_t blocks, int threads,
                                    int shared_bytes = 0) {
  const DeviceInfo& info = ctx.info();
  if (fits_between_products(ctx, blocks)) {
    return {dim3(info.multiprocessors), dim3(threads), info.half_shared_bytes()};
  }
  return {dim3(blocks), dim3(threads), shared_bytes};
}

}  // namespace qmill::cuda
