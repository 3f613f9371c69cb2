// Runs an op whose arguments hold its logic, as a function `apply(index)` that both back ends call.
#pragma once

#include <cstdint>

#include "base/integer.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace qmill::cuda {

template <class Args>
struct EachParams {
  static constexpr int kThreads = 256;

  Args args;
  int64_t count;
};

/// A thread for each call of `args.apply`.
template <class Args>
__global__ void apply_each_kernel(const __grid_constant__ EachParams<Args> p) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  const int64_t i = int64_t{blockIdx.x} * EachParams<Args>::kThreads + threadIdx.x;
  if (i < p.count) p.args.apply(i);
}

template <class Args>
void apply_each(const DeviceContext& ctx, const Args& args, int64_t count) {
  constexpr int kThreads = EachParams<Args>::kThreads;
  launch(ctx, apply_each_kernel<Args>, {.grid = dim3(ceil_div(count, kThreads)), .block = kThreads},
         {args, count});
}

}  // namespace qmill::cuda
