#pragma once

#include <cstdint>

#include "cuda/launch.cuh"

namespace qmill::cuda {

inline bool fits_between_products(const DeviceContext& ctx, int64_t blocks) {
  return ctx.info().dependent_launch && blocks <= ctx.info().multiprocessors;
}

/// The launch shape of a small kernel that runs between two matrix products and needs `blocks`
/// blocks. It may get more. The extra blocks must call `griddep_wait`, and may then exit.
///
/// A small grid is padded to one block for each multiprocessor, with half of its shared memory, as
/// the products have. Only then can the next product start early and fetch its weights meanwhile
/// (see `Overlap`).
inline LaunchShape between_products(const DeviceContext& ctx, int64_t blocks, int threads,
                                    int shared_bytes = 0) {
  const DeviceInfo& info = ctx.info();
  if (fits_between_products(ctx, blocks)) {
    return {dim3(info.multiprocessors), dim3(threads), info.half_shared_bytes()};
  }
  return {dim3(blocks), dim3(threads), shared_bytes};
}

}  // namespace qmill::cuda
