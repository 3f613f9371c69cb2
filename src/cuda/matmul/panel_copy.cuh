// How a producer thread copies one stage of weights: the same bytes of each slab of a panel.
#pragma once

#include "cuda/ptx/copy.cuh"

namespace qmill::cuda {

/// Copies `bytes` from each of `slabs` slabs. A pitch is the distance from one slab to the next.
template <int Unrolled = 1>
__device__ __forceinline__ void copy_slabs(std::byte* to, int to_pitch, const std::byte* from,
                                           int from_pitch, int bytes, int slabs,
                                           ptx::Mbarrier* barrier, ptx::CachePolicy policy) {
#pragma unroll Unrolled
  for (int slab = 0; slab < slabs; ++slab, to += to_pitch, from += from_pitch)
    ptx::cp_async_bulk(to, from, bytes, barrier, policy);
}

/// `copy_slabs`, unrolled if the panel is whole. In a loop, each copy's operands must wait for the
/// uniform registers of the copy before it.
template <int PanelSlabs>
__device__ __forceinline__ void copy_panel(std::byte* to, int to_pitch, const std::byte* from,
                                           int from_pitch, int bytes, int slabs,
                                           ptx::Mbarrier* barrier, ptx::CachePolicy policy) {
  if (slabs != PanelSlabs)
    return copy_slabs(to, to_pitch, from, from_pitch, bytes, slabs, barrier, policy);
  copy_slabs<PanelSlabs>(to, to_pitch, from, from_pitch, bytes, PanelSlabs, barrier, policy);
}

}  // namespace qmill::cuda
