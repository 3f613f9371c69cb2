// Rounds weights of any format to int8 with one scale for each row, for the 8-bit wgmma kernel.
// Bound by memory and by unpacking about equally.
//
// Integer accumulation also allows only one scale for each token, and a token's outliers would
// leave its other activations few bits. So each 64 columns of both operands go through a Hadamard
// transform, which spreads an outlier over them and preserves their dot product. prepare.cu
// transforms the activations.
//
// A block takes a slab and reads it twice: to find each row's largest value, and to round it.
#include "cuda/launch.cuh"
#include "cuda/layouts/unpack.cuh"
#include "cuda/layouts/visit_encoding.cuh"
#include "cuda/matmul/requantize.h"
#include "cuda/ptx/max.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/tile/byte_codes.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda {
namespace {

using tiled::kLanes;
using tiled::kSlabRows;
using tiled::kStepFragments;
using tiled::kTileSteps;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kLanes;

/// A lane's values of a step: [fragment][row of its pair][value], in the order of `kI8`.
using StepValues = float[kStepFragments][2][4];

/// Entry (k, n) of Sylvester's Hadamard matrix is -1 if k and n share an odd number of bits.
class Hadamard {
 public:
  __device__ Hadamard() {
    const int lane = threadIdx.x % kLanes, k = lane % 4 * 2, n = lane / 4;
    const auto entry = [&](int row) { return __popc(row & n) % 2 == 0 ? 1.0F : -1.0F; };
    eight_ = narrow_pair<half>({entry(k), entry(k + 1)});
  }

  /// Tensor cores transform each fragment, and sums and differences then join the four.
  __device__ __forceinline__ void apply(const StepFragments& fragments, StepValues& values) const {
    constexpr uint32_t kSigns = in_both_halves(0x8000);
#pragma unroll
    for (int f = 0; f < kStepFragments; ++f) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        float d[4] = {};
        ptx::mma_m16n8k16<half>(d, fragments[f], eight_, side == 0 ? eight_ : eight_ ^ kSigns);
#pragma unroll
        for (int i = 0; i < 4; ++i) values[f][i / 2][2 * side + i % 2] = d[i];
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float across[kStepFragments];
#pragma unroll
      for (int f = 0; f < kStepFragments; ++f) across[f] = values[f][i / 4][i % 4];
      hadamard(across);
#pragma unroll
      for (int f = 0; f < kStepFragments; ++f) values[f][i / 4][i % 4] = across[f];
    }
  }

 private:
  uint32_t eight_;  ///< The matrix of size 8, as one register of an mma's B.
};

/// Calls `use(step, values)` for each of this warp's steps of the slab.
template <class Encoding, class Use>
__device__ __forceinline__ void transform_steps(const std::byte* slab, int steps, SharedTable table,
                                                const Use& use) {
  constexpr tiled::Shape kShape = TileReader<Encoding>::kShape;
  const Hadamard transform;
#pragma unroll 1
  for (int first = warp_index() * kTileSteps; first < steps; first += kWarps * kTileSteps) {
    const std::byte* const tile = slab + int64_t{first / kTileSteps} * kShape.tile_bytes();
    const TileReader<Encoding> reader(tile, threadIdx.x % kLanes, table);
#pragma unroll
    for (int pair = 0; pair < kTileSteps; pair += 2) {
      if (kShape.short_tiles && first + pair >= steps) break;
      // The loads of two steps are in flight together. A missing one repeats the other.
      const bool whole = !kShape.short_tiles || first + pair + 1 < steps;
      StepFragments fragments[2];
      reader.unpack(tile + kShape.tile_bytes(pair), pair, fragments[0]);
      reader.unpack(tile + kShape.tile_bytes(whole ? pair + 1 : pair), pair + 1, fragments[1]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        StepValues values;
        transform.apply(fragments[i], values);
        if (i == 0 || whole) use(first + pair + i, values);
      }
    }
  }
}

template <class Encoding>
__device__ __forceinline__ void requantize_slab(const RequantizeParams& p, SharedTable table,
                                                uint32_t (&row_peaks)[kSlabRows]) {
  const int index = p.from.part_index(blockIdx.x), lane = threadIdx.x % kLanes;
  const WeightList::Part &from = p.from.parts[index], &to = p.to.parts[index];
  const int slab = blockIdx.x - from.first_group;
  const std::byte* const source = from.slabs + slab * from.slab_bytes;

  float peaks[2] = {};
  transform_steps<Encoding>(source, p.from.steps, table, [&](int, const StepValues& values) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int odd = i / 4 % 2;
      peaks[odd] = ptx::max_nan(peaks[odd], fabsf(values[i / 8][odd][i % 4]));
    }
  });
  uint32_t* const own_peaks = &row_peaks[lane / 4 * 2];
#pragma unroll
  for (int odd = 0; odd < 2; ++odd) atomicMax(own_peaks + odd, __float_as_uint(peaks[odd]));
  __syncthreads();

  ptx::griddep_wait();  // The product before this one may be reading the same workspace.
  if (threadIdx.x < kSlabRows) {
    const int row = slab * kSlabRows + threadIdx.x;
    const_cast<float*>(to.row_scales)[row] =
        from.row_scales[row] * (__uint_as_float(row_peaks[threadIdx.x]) / 127);
  }
  const auto gain = [&](int odd) {
    return own_peaks[odd] == 0 ? 0 : __fdividef(127, __uint_as_float(own_peaks[odd]));
  };
  const float gains[] = {gain(0), gain(1)};
  uint4* const target =
      reinterpret_cast<uint4*>(const_cast<std::byte*>(to.slabs) + slab * to.slab_bytes);
  constexpr int kStepRuns = 2 * kLanes;
  transform_steps<Encoding>(source, p.from.steps, table, [&](int step, const StepValues& values) {
    const auto word = [&](int f, int odd) { return to_int8(values[f][odd], gains[odd]); };
#pragma unroll
    for (int f = 0; f < kStepFragments; f += 2) {
      target[step * kStepRuns + f / 2 * kLanes + lane] = {word(f, 0), word(f, 1), word(f + 1, 0),
                                                          word(f + 1, 1)};
    }
  });
  if (p.to.steps > p.from.steps && threadIdx.x < kStepRuns)
    target[p.from.steps * kStepRuns + threadIdx.x] = {};
}

__global__ void __launch_bounds__(kThreads, 2)
    requantize(const __grid_constant__ RequantizeParams p) {
  if (!ptx::kHopper) return;  // Only Hopper's wgmma kernel reads the results.
  extern __shared__ __align__(128) std::byte codebook[];
  // The bits of each row's largest magnitude. Compared as integers, a NaN is the largest.
  __shared__ uint32_t row_peaks[kSlabRows];
  ptx::griddep_launch_dependents();
  if (threadIdx.x < kSlabRows) row_peaks[threadIdx.x] = 0;
  visit_encoding(p.from.part_of(blockIdx.x).format, [&]<class Encoding>(Encoding) {
    const SharedTable table{codebook};
    stage_codebook<Encoding, kThreads>(table);
    __syncthreads();
    requantize_slab<Encoding>(p, table, row_peaks);
  });
}

}  // namespace

void launch_requantize(const DeviceContext& ctx, const RequantizeParams& params) {
  launch(ctx, requantize, {dim3(params.from.groups), dim3(kThreads), params.from.table_bytes},
         params);
}

}  // namespace qmill::cuda
