// How a streaming block loads and converts its activations.
#pragma once

#include "cuda/matmul/input.cuh"
#include "cuda/matmul/stream_block.cuh"

namespace qmill::cuda::stream {

/// Brings the activations into shared memory. A warp takes one tile of one token at a time, so a
/// tile's scale needs no block barrier. With few tiles, several warps share the tokens of each.
template <class T>
class Stager {
 public:
  __device__ Stager(const Block& block, int warp, int lane)
      : block_(block),
        in_(block.p.in),
        first_{warp >> block.p.plan.share_bits, warp & (shares() - 1)},
        lane_(lane),
        x_(static_cast<const T*>(in_.x) + block.first_token * in_.stride) {}

  __device__ static bool copies(const Input& in) { return in.dtype != DType::kF32 && in.aligned; }

  /// Waits for the previous kernel, and starts the copies that need no registers. They are the same
  /// for both 16-bit types.
  __device__ void start() const {
    if (in_.is_plain()) {
#pragma unroll 1
      for (int i = threadIdx.x; i < block_.tiles() * block_.width; i += kThreads)
        block_.tile_scales(0)[i] = 1;
    }
    const int tiles = copies(in_) && first_.token < block_.tokens ? block_.tiles() : 0;
    const int step = next_tile({}).tile;
    const int64_t token_step = in_.stride * shares();
    const int place_step = block_.pitch() * shares();
    int col = column(first_);
    const T* source = x_ + first_.token * in_.stride + col;
    half* target = place(first_);
#pragma unroll 1
    for (int tile = first_.tile; tile < tiles; tile += step) {
      const T* from = source;
      half* to = target;
      int token = first_.token;
      // If this stood before the loop, ptxas would move it ahead of the address arithmetic.
      ptx::griddep_wait();
#pragma unroll 1
      do {
        ptx::cp_async(to, from, col < in_.cols);
        from += token_step;
        to += place_step;
      } while ((token += shares()) < block_.tokens);
      col += step * kTileCols;
      source += step * kTileCols;
      target += step * kTileCols;
    }
    ptx::griddep_wait();
  }

  template <bool Alone>
  __device__ void finish() const {
    if (first_.token >= block_.tokens) return;
    if (!in_.aligned) {
      convert<false>([&](Piece piece) { return load<false>(piece); });
    } else if constexpr (sizeof(T) == sizeof(half)) {
      if (in_.is_plain()) return;
      if (std::is_same_v<T, nv_bfloat16> && in_.norm_weight == nullptr && shares() < block_.tokens)
        return convert_bf16<Alone>();
      convert<true>([&](Piece piece) {
        ptx::cp_async_wait_all();
        return *reinterpret_cast<const Packed<T>*>(place(piece));
      });
    } else {
      Packed<T> next = load<true>(first_);
      convert<true>([&](Piece piece) {
        const Packed<T> run = next;
        next = load<true>(after(piece));
        return run;
      });
    }
  }

 private:
  static_assert(kTileCols == kLanes * Run::kCols);

  struct Piece {
    int tile;  ///< Among the block's.
    int token;
  };

  __device__ int shares() const { return 1 << block_.p.plan.share_bits; }
  __device__ bool exists(Piece piece) const { return piece.tile < block_.tiles(); }
  __device__ int column(Piece piece) const {
    return (block_.first_tile() + piece.tile) * kTileCols + lane_ * Run::kCols;
  }
  __device__ half* place(Piece piece) const {
    return block_.activations(piece.token) + piece.tile * kTileCols + lane_ * Run::kCols;
  }
  __device__ Piece next_tile(Piece piece) const {
    return {piece.tile + (kWarps >> block_.p.plan.share_bits), first_.token};
  }
  __device__ Piece after(Piece piece) const {
    const int token = piece.token + shares();
    return token < block_.tokens ? Piece{piece.tile, token} : next_tile(piece);
  }

  template <bool Aligned>
  __device__ Packed<T> load(Piece piece) const {
    return load_run<Aligned>(x_ + piece.token * in_.stride, column(piece),
                             exists(piece) ? in_.cols : 0);
  }

  /// Converts bf16 activations without a norm in place, as `convert` would, but four tokens at a
  /// time.
  template <bool Alone>
  __device__ void convert_bf16() const {
    using Pairs = Packed<nv_bfloat16>;
    constexpr int kTokenLanes = 8;
    constexpr int kRuns = kLanes / kTokenLanes;
    ptx::cp_async_wait_all();
    __syncwarp();
#pragma unroll 1
    for (Piece piece = first_; exists(piece); piece = next_tile(piece)) {
#pragma unroll 1
      for (; piece.token < block_.tokens; piece.token += kRuns * shares()) {
        const int token = piece.token + lane_ / kTokenLanes * shares();
        const bool own = token < block_.tokens;
        Pairs* const runs = reinterpret_cast<Pairs*>(block_.activations(token)) +
                            piece.tile * kLanes + lane_ % kTokenLanes;
        nv_bfloat162 top{};
        Pairs held[kRuns];
#pragma unroll
        for (int i = 0; i < kRuns; ++i) {
          held[i] = own ? runs[i * kTokenLanes] : Pairs{};
#pragma unroll
          for (const uint32_t pair : held[i].words) top = __hmax2(top, __habs2(as_bf16x2(pair)));
        }
        Peak peak{uint32_t{__bfloat16_as_ushort(__hmax(top.x, top.y))} << 16};
        peak.reduce_over<kTokenLanes>();
        if (!own) continue;
        const nv_bfloat162 gain = __float2bfloat162_rn(peak.gain());
#pragma unroll(Alone ? kRuns : 2)  // With fewer registers, the runs are read again.
        for (int i = 0; i < kRuns; ++i) {
          Pairs run = Alone ? held[i] : runs[i * kTokenLanes];
#pragma unroll
          for (uint32_t& pair : run.words) pair = scaled_to_fp16(pair, gain);
          runs[i * kTokenLanes] = run;
        }
        if (lane_ % kTokenLanes == 0) block_.tile_scales(piece.tile)[token] = peak.scale();
      }
    }
  }

  template <bool Aligned, class Read>
  __device__ void convert(Read read) const {
    const bool norm = in_.norm_weight != nullptr;
#pragma unroll 1
    for (Piece piece = first_; exists(piece); piece = next_tile(piece)) {
      Run weights;
      if (norm) weights = Run(load_run<Aligned>(in_.norm_weight, column(piece), in_.cols));
#pragma unroll 1
      for (; piece.token < block_.tokens; piece.token += shares()) {
        Run values(read(piece));
        if (norm) {
          const double squares = warp_sum_of_squares(values);
          if (lane_ == 0) block_.tile_squares(piece.tile)[piece.token] = squares;
          values.multiply(weights);
        }
        Peak peak;
        peak.add(values.value);
        peak.reduce_over_warp();
        *reinterpret_cast<uint4*>(place(piece)) = values.to_fp16(peak);
        if (lane_ == 0) block_.tile_scales(piece.tile)[piece.token] = peak.scale();
      }
    }
  }

  const Block& block_;
  const Input& in_;
  Piece first_;
  int lane_;
  const T* x_;
};

/// Computes each token's RMS norm factor. One warp calls this, and its lanes divide the tokens.
__device__ inline void find_norm_factors(const Block& block, int lane) {
  const int token_lanes = kLanes / block.width;
  const int token = lane / token_lanes;
  const bool leads = lane % token_lanes == 0;
  double squares = 0;
#pragma unroll 1
  for (int tile = lane % token_lanes; tile < block.tiles(); tile += token_lanes)
    squares += block.tile_squares(tile)[min(token, block.tokens - 1)];
  for (int distance = 1; distance < token_lanes; distance *= 2)
    squares += __shfl_xor_sync(kAllLanes, squares, distance);
  if (block.paired()) {
    Inbox& inbox = block.inbox();
    if (leads) ptx::st_async(&inbox.squares[token], squares, &inbox.squares_here, block.rank ^ 1);
    ptx::mbarrier_wait(&inbox.squares_here, 0);
    squares += inbox.squares[token];
  }
  if (leads) block.norm_factors()[token] = norm_factor(block.p.in, squares);
}

}  // namespace qmill::cuda::stream
