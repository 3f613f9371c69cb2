// Y = X W^T for many tokens on any GPU, with 8-bit activations. Bound by scaling: the tensor cores
// multiply a group's integer levels by a run's codes, and each such product is scaled in fp32.
//
// Blocks are persistent and follow a `TileSchedule`. Each of eight warps owns one slab of the
// block's panel for all of the tile's tokens. A stage holds one step, and `cp.async` fills the
// others meanwhile, if there are any. Dense weights have no levels: they meet fp16 activations in
// the same loop.

#include "cuda/launch.cuh"
#include "cuda/layouts/unpack.cuh"
#include "cuda/layouts/visit_encoding.cuh"
#include "cuda/matmul/int8.h"
#include "cuda/matmul/tile_sums.cuh"
#include "cuda/ptx/forget.cuh"
#include "cuda/ptx/imma.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda {
namespace {

using tiled::kLanes;
using tiled::kTileSteps;

constexpr int kTokens = Int8Plan::kTileTokens;
constexpr int kThreads = TilePlan::kPanelSlabs * kLanes;
using Sums = float[TileSums<kTokens>::kCount];

/// The pipeline that brings a piece's steps through shared memory. A warp copies its own slab, and
/// a share of the activations.
template <class Encoding>
class Stages {
 public:
  static constexpr Int8Stages kSizes{TileReader<Encoding>::kShape, DenseEncoding<Encoding>,
                                     ptx::kTuring};
  static constexpr int kCount = kSizes.count;

  __device__ Stages(const Int8Params& p, std::byte* shared, const Piece& piece, int warp)
      : activations_(shared),
        weights_(shared + kSizes.activation_bytes + warp * kSizes.slab_bytes),
        steps_(uniform(min(piece.end * kTileSteps, p.weights.steps) - piece.begin * kTileSteps)),
        unfetched_(steps_),
        tokens_(uniform(piece.tokens.count)) {
    constexpr tiled::Shape kShape = TileReader<Encoding>::kShape;
    const WeightList::Part& part = p.weights.parts[piece.part];
    // A warp past the weight's end repeats its last slab, and stores nothing.
    const int row = min(piece.first_row + warp * tiled::kSlabRows, part.rows - 1);
    next_weights_ = part.slabs + piece.tokens.expert * p.expert_bytes +
                    row / tiled::kSlabRows * part.slab_bytes + piece.begin * kShape.tile_bytes() +
                    16 * (threadIdx.x % kLanes);
    const int offset = piece.begin * kTileSteps * kSizes.token_bytes + in_token();
    next_activations_ = p.activations + (piece.tokens.first + token()) * p.stride + offset;
    row_left_ = token() < tokens_ ? static_cast<int>(p.row_bytes) - offset : 0;
  }

  __device__ int tokens() const { return tokens_; }
  __device__ int steps() const { return steps_; }
  __device__ const std::byte* header() const { return weights_; }

  /// `step` counts within a tile.
  __device__ std::byte* weights(int step) const {
    constexpr tiled::Shape kShape = TileReader<Encoding>::kShape;
    return weights_ + kShape.tile_bytes(step % kCount);
  }
  __device__ std::byte* activations(int step, int token) const {
    return activations_ + (step % kCount * kTokens + token) * kSizes.token_pitch;
  }

  /// Starts the next step's group of copies, which is empty past the piece's end.
  __device__ __forceinline__ void fetch(int step) {
    if (unfetched_-- > 0) {
      fetch_weights(step);
      fetch_activations(step);
    }
    ptx::cp_async_commit();
  }

 private:
  /// Four threads copy a token's activations.
  static_assert(kThreads == 4 * kTokens);
  __device__ static int token() { return threadIdx.x / 4; }
  __device__ static int in_token() { return 16 * (threadIdx.x % 4); }

  __device__ __forceinline__ void fetch_weights(int step) {
    constexpr tiled::Shape kShape = TileReader<Encoding>::kShape;
    const int header = step == 0 ? kShape.header_bytes : 0;
    const int bytes = header + kShape.step_bytes;
    const int own = 16 * (threadIdx.x % kLanes);
#pragma unroll
    for (int i = 0; i < bytes; i += 16 * kLanes) {
      if (own < bytes - i) ptx::cp_async(weights(step) - header + own + i, next_weights_ + i);
    }
    next_weights_ += bytes;
  }

  /// Bytes beyond a row's end are filled with zeros.
  __device__ __forceinline__ void fetch_activations(int step) {
#pragma unroll
    for (int i = 0; i < kSizes.token_bytes; i += 4 * 16) {
      if (in_token() >= kSizes.token_bytes - i) break;
      ptx::cp_async(activations(step, token()) + in_token() + i, next_activations_ + i,
                    i < row_left_);
    }
    next_activations_ += kSizes.token_bytes;
    row_left_ -= kSizes.token_bytes;
  }

  std::byte* activations_;
  std::byte* weights_;
  int steps_;
  int unfetched_;
  int tokens_;
  const std::byte* next_weights_;
  const std::byte* next_activations_;
  int row_left_;
};

/// An integer accumulator that starts at `kBiasBits` holds the bits of the float `kBias` plus its
/// sum. That avoids a slow integer-to-float conversion.
constexpr int kBiasBits = 0x4B400000;
constexpr float kBias = 0x1.8p23F;

template <class Encoding>
__device__ __forceinline__ void multiply_step(const TileReader<Encoding>& reader,
                                              const Stages<Encoding>& stages, int step,
                                              Sums& sums) {
  using Levels = StepLevels<Encoding>;
  using tiled::Int8Record;
  constexpr int kCols = Levels::kGroupCols;
  constexpr bool kSumsCodes = Levels::kHasOffsets && kCols != Int8Record::kRunCols;
  constexpr int kBurstTokens = kSumsCodes ? 8 : 16;
  const int lane = threadIdx.x % kLanes;
  Levels levels;
  reader.unpack_levels(stages.weights(step), step, levels);
#pragma unroll
  for (int token = 0; token < kTokens; token += 8) {
    // The branch also keeps ptxas from starting more products than the registers hold.
    if (token % kBurstTokens == 0 && token > 0 && token >= stages.tokens()) break;
    uint32_t codes[4];
    ptx::ldmatrix_x4(codes, stages.activations(step, token + lane % 8) + 16 * (lane / 8));
    const auto* const records =
        reinterpret_cast<const Int8Record*>(stages.activations(step, token + 2 * (lane % 4)));
#pragma unroll
    for (int group = 0; group < Levels::kGroups; ++group) {
      const int first = group * kCols / 16;
      Int8Record::Run runs[] = {records[0].runs[first / 2], records[1].runs[first / 2]};
      int biased[4];
      if constexpr (kSumsCodes) {
        constexpr uint32_t kOnes[] = {0x01010101, 0x01010101};
        ptx::imma_m16n8<kCols>(biased, kOnes, &codes[first], kBiasBits);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          runs[i].sum = (__int_as_float(biased[i]) - kBias) * runs[i].size;
      }
      ptx::imma_m16n8<kCols>(biased, &levels.bytes[2 * first], &codes[first], kBiasBits);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // A scale has only the bits of an fp16, so its product with the bias is exact.
        const float scale = levels.scales[group][i / 2];
        float& sum = sums[token / 2 + i];
        sum = fmaf(fmaf(__int_as_float(biased[i]), scale, -kBias * scale), runs[i % 2].size, sum);
        if constexpr (Levels::kHasOffsets)
          sum = fmaf(levels.offsets[group][i / 2], runs[i % 2].sum, sum);
      }
    }
  }
}

template <DenseEncoding Encoding>
__device__ __forceinline__ void multiply_step(const TileReader<Encoding>& reader,
                                              const Stages<Encoding>& stages, int step,
                                              Sums& sums) {
  const int lane = threadIdx.x % kLanes;
  int own = lane % 8 * stages.kSizes.token_pitch + 16 * (lane / 8);
  ptx::forget(own);  // Or each half of a step would hold an address in a register throughout.
  StepFragments a;
  reader.unpack(stages.weights(step), step, a);
#pragma unroll
  for (int i = 0; i < tiled::kStepFragments; i += 2) {
#pragma unroll
    for (int token = 0; token < kTokens; token += 8) {
      auto& eight = reinterpret_cast<float(&)[4]>(sums[token / 2]);
      uint32_t b[4];
      ptx::ldmatrix_x4(b, stages.activations(step, token) + own + 32 * i);
      ptx::mma_m16n8k16<half>(eight, a[i], b[0], b[1]);
      ptx::mma_m16n8k16<half>(eight, a[i + 1], b[2], b[3]);
    }
  }
}

template <class Encoding>
__device__ __forceinline__ void multiply(Stages<Encoding> stages, SharedTable codebook,
                                         Sums& sums) {
  constexpr int kAhead = Stages<Encoding>::kCount - 1;
  const auto wait_for_step = [&](int step) {
    if constexpr (kAhead == 0) {
      __syncthreads();  // Each warp is done with the only stage.
      stages.fetch(step);
    }
    ptx::cp_async_wait<std::max(kAhead - 1, 0)>();
    // The step has arrived for all warps, and all are done with the previous one.
    __syncthreads();
  };

#pragma unroll
  for (int step = 0; step < kAhead; ++step) stages.fetch(step);
#pragma unroll 1
  for (int left = stages.steps(); left > 0; left -= kTileSteps) {
    wait_for_step(0);
    const TileReader<Encoding> reader(stages.header(), threadIdx.x % kLanes, codebook);
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      if (TileReader<Encoding>::kShape.short_tiles && step > 0 && step == left) break;
      if (step > 0) wait_for_step(step);
      if constexpr (kAhead > 0) stages.fetch((step + kAhead) % kTileSteps);
      multiply_step(reader, stages, step, sums);
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2) int8_matmul(const __grid_constant__ Int8Params p) {
  extern __shared__ __align__(128) std::byte shared[];
  const Format format = p.weights.parts[0].format;
  const SharedTable codebook{shared + p.plan.codebook_offset};
  visit_encoding(format,
                 [&]<class Encoding>(Encoding) { stage_codebook<Encoding, kThreads>(codebook); });
  __shared__ int worker;  // Not in registers, which the main loop needs.
  __shared__ Piece queue[2];
  if (threadIdx.x == 0) worker = claim_worker(p, p.plan);
  ptx::griddep_wait();
#pragma unroll 1
  for (int i = 0;; ++i) {
    Piece& piece = queue[i % 2];
    if (threadIdx.x == 0) {
      const Pieces pieces(p, p.plan, worker);
      piece.end = 0;
      if (i < pieces.size()) piece = pieces[i];
    }
    // The piece is known, and each warp is done with the previous piece's stages.
    __syncthreads();
    if (uniform(piece.end) == 0) return;
    // If this were computed earlier, each encoding's offsets would be held in registers throughout.
    const int warp = warp_index();
    Sums sums = {};
    visit_encoding(format, [&]<class Encoding>(Encoding) {
      multiply(Stages<Encoding>(p, shared, piece, warp), codebook, sums);
    });
    // This is constructed after the main loop, because it holds registers of its own.
    TileSums<kTokens> tile(p, p.plan, piece, warp);
#pragma unroll
    for (int j = 0; j < tile.kCount; ++j) tile.values[j] = sums[j];
    tile.finish();
  }
}

}  // namespace

void launch_int8_matmul(const DeviceContext& ctx, const Int8Params& params) {
  launch(ctx, int8_matmul, {dim3(params.plan.blocks()), dim3(kThreads), params.plan.shared_bytes},
         params);
}

}  // namespace qmill::cuda
