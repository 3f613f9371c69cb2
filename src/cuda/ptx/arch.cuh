#pragma once

#include <cstddef>
#include <cstdint>

namespace qmill::ptx {

// What the architecture being compiled has. A kernel that needs more puts its body under
// `if constexpr`, so one source builds for every GPU.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
/// Turing lacks asynchronous copies, mbarriers, warp reductions, bf16 and the larger shapes of mma.
/// The wrappers do without them.
inline constexpr bool kTuring = true;
#else
inline constexpr bool kTuring = false;
#endif
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
inline constexpr bool kSm90 = true;  ///< Bulk copies, clusters and dependent launch.
#else
inline constexpr bool kSm90 = false;
#endif
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
inline constexpr bool kHopper = true;  ///< wgmma and setmaxnreg.
#else
inline constexpr bool kHopper = false;
#endif

/// For launch bounds: the `wanted` blocks of `threads`, or as many as a multiprocessor can hold.
constexpr int resident_blocks(int threads, int wanted) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  constexpr int kMostThreads = 1024;
#elif __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
  constexpr int kMostThreads = 2048;
#else
  constexpr int kMostThreads = 1536;
#endif
  return threads * wanted <= kMostThreads ? wanted : kMostThreads / threads;
}

/// The 32-bit address by which instructions name a place in this block's shared memory.
__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline const std::byte* shared_pointer(uint32_t address) {
  return static_cast<const std::byte*>(__cvta_shared_to_generic(address));
}

}  // namespace qmill::ptx
