// Hopper's asynchronous matrix instructions, issued by a warpgroup: four warps, each of which holds
// 16 of the 64 rows. A in registers and each 8 columns of D are laid out as for `mma_m16n8k16`.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/ptx/arch.cuh"

namespace qmill::ptx {

/// Names an operand in shared memory that has 128-byte rows under the 128-byte swizzle, in atoms
/// of eight rows aligned to 1024 bytes.
struct MatrixDescriptor {
  uint64_t bits;

  /// `leading_bytes` matters only for a transposed operand wider than one row: it is the distance
  /// between its blocks of 64 columns.
  __device__ static MatrixDescriptor swizzle128(const void* tile, uint32_t leading_bytes = 16) {
    constexpr uint64_t kAtomBytes = 1024;
    return {(shared_address(tile) & 0x3FFFF) >> 4 | uint64_t{leading_bytes >> 4} << 16 |
            (kAtomBytes >> 4) << 32 | uint64_t{1} << 62};
  }

  __device__ MatrixDescriptor advanced(uint32_t bytes) const {
    return {(bits & ~uint64_t{0xFFFFFFFF}) | (static_cast<uint32_t>(bits) + (bytes >> 4))};
  }
};

/// Orders earlier writes to A and accumulator registers before the wgmmas that follow.
__device__ inline void wgmma_fence() {
  if constexpr (kHopper) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit() {
  if constexpr (kHopper) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most `Pending` committed groups are unfinished.
template <int Pending>
__device__ inline void wgmma_wait() {
  if constexpr (kHopper)
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving uses of `registers` across a neighbouring fence or wait.
template <int N>
__device__ inline void pin(float (&registers)[N]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}

template <int N>
__device__ inline void pin(uint32_t (&registers)[N]) {
#pragma unroll
  for (uint32_t& value : registers) asm volatile("" : "+r"(value)::"memory");
}

/// Lowers or raises each thread's registers to `Count`, for the whole warpgroup.
template <int Count>
__device__ inline void setmaxnreg_dec() {
  if constexpr (kHopper) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ inline void setmaxnreg_inc() {
  if constexpr (kHopper) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// An asm statement must spell out its registers. For N columns, QMILL_D<N> names the accumulators
// and QMILL_BIND<N> binds them; the other operands are numbered after them.
// clang-format off
#define QMILL_D16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define QMILL_D32 QMILL_D16 \
  ", %8, %9, %10, %11, %12, %13, %14, %15"
#define QMILL_D64 QMILL_D32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29" \
  ", %30, %31"
#define QMILL_D128 QMILL_D64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45" \
  ", %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59" \
  ", %60, %61, %62, %63"
#define QMILL_D192 QMILL_D128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77" \
  ", %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91" \
  ", %92, %93, %94, %95"
#define QMILL_D256 QMILL_D192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105" \
  ", %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119" \
  ", %120, %121, %122, %123, %124, %125, %126, %127"
#define QMILL_BIND16(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define QMILL_BIND32(i) QMILL_BIND16(i), QMILL_BIND16(i + 8)
#define QMILL_BIND64(i) QMILL_BIND32(i), QMILL_BIND32(i + 16)
#define QMILL_BIND128(i) QMILL_BIND64(i), QMILL_BIND64(i + 32)
#define QMILL_BIND192(i) QMILL_BIND128(i), QMILL_BIND64(i + 64)
#define QMILL_BIND256(i) QMILL_BIND128(i), QMILL_BIND128(i + 64)

#define QMILL_WGMMA(type, n, operands, keep, transposes) \
  "{\n.reg .pred p;\nsetp.ne.b32 p, " keep ", 0;\n" \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
  " {" QMILL_D##n "}, " operands ", p, 1, 1, " transposes ";\n}"
#define QMILL_RS(type, n, operands, keep, transpose) \
  asm volatile(QMILL_WGMMA(type, n, operands, keep, transpose) : QMILL_BIND##n(0) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits), "r"(int{accumulate}), \
                 "n"(int{TransposeB}))
#define QMILL_SS(type, n, operands, keep, transpose) \
  asm volatile(QMILL_WGMMA(type, n, operands, keep, "0, " transpose) : QMILL_BIND##n(0) \
               : "l"(a.bits), "l"(b.bits), "r"(int{accumulate}), "n"(int{TransposeB}))

#define QMILL_RS_OF_WIDTH_N(type) \
  if constexpr (N == 16) QMILL_RS(type, 16, "{%8, %9, %10, %11}, %12", "%13", "%14"); \
  if constexpr (N == 32) QMILL_RS(type, 32, "{%16, %17, %18, %19}, %20", "%21", "%22"); \
  if constexpr (N == 64) QMILL_RS(type, 64, "{%32, %33, %34, %35}, %36", "%37", "%38"); \
  if constexpr (N == 128) QMILL_RS(type, 128, "{%64, %65, %66, %67}, %68", "%69", "%70"); \
  if constexpr (N == 192) QMILL_RS(type, 192, "{%96, %97, %98, %99}, %100", "%101", "%102"); \
  if constexpr (N == 256) QMILL_RS(type, 256, "{%128, %129, %130, %131}, %132", "%133", "%134");
#define QMILL_SS_OF_WIDTH_N(type) \
  if constexpr (N == 16) QMILL_SS(type, 16, "%8, %9", "%10", "%11"); \
  if constexpr (N == 32) QMILL_SS(type, 32, "%16, %17", "%18", "%19"); \
  if constexpr (N == 64) QMILL_SS(type, 64, "%32, %33", "%34", "%35"); \
  if constexpr (N == 128) QMILL_SS(type, 128, "%64, %65", "%66", "%67"); \
  if constexpr (N == 192) QMILL_SS(type, 192, "%96, %97", "%98", "%99"); \
  if constexpr (N == 256) QMILL_SS(type, 256, "%128, %129", "%130", "%131");
// clang-format on

template <int N>
concept WgmmaWidth = (N == 16 || N == 32 || N == 64 || N == 128 || N == 192 || N == 256);

/// d[64, N] = a[64, 16] * b + (d if `accumulate`), on operands of type T: `half` or `nv_bfloat16`.
/// A row of `b` in memory runs along the 16 summed values, or with `TransposeB` along N.
template <class T, int N, bool TransposeB = false>
requires WgmmaWidth<N> __device__ inline void wgmma(float (&d)[N / 2], const uint32_t (&a)[4],
                                                    MatrixDescriptor b, bool accumulate = true) {
  if constexpr (kHopper && std::is_same_v<T, half>) {
    QMILL_RS_OF_WIDTH_N("f16")
  } else if constexpr (kHopper) {
    QMILL_RS_OF_WIDTH_N("bf16")
  }
}

/// The same with `a` in shared memory.
template <class T, int N, bool TransposeB = false>
requires WgmmaWidth<N> __device__ inline void wgmma(float (&d)[N / 2], MatrixDescriptor a,
                                                    MatrixDescriptor b, bool accumulate = true) {
  if constexpr (kHopper && std::is_same_v<T, half>) {
    QMILL_SS_OF_WIDTH_N("f16")
  } else if constexpr (kHopper) {
    QMILL_SS_OF_WIDTH_N("bf16")
  }
}

}  // namespace qmill::ptx
