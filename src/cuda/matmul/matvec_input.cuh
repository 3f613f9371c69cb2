// How a matrix-vector block loads its activations and chooses its experts.
#pragma once

#include "cuda/experts/route.cuh"
#include "cuda/matmul/input.cuh"
#include "cuda/matmul/matvec_block.cuh"

namespace qmill::cuda::matvec {

/// Brings the activations into shared memory as fp16. A warp takes whole tiles, so a tile's scale
/// needs no block barrier.
class Stager {
 public:
  /// Works out the first address while the previous kernel runs.
  __device__ Stager(const Block& block, int warp, int lane)
      : block_(block), in_(block.p.in), warp_(warp), lane_(lane) {
    if (warp < block.input_tiles()) first_ = find(warp);
    ptx::forget(first_.values);
    ptx::forget(first_.column);
  }

  /// Stages this warp's tiles. It calls `wait`, which waits for the previous kernel, as late as it
  /// can.
  template <class Wait>
  __device__ __forceinline__ void run(Wait wait) const {
    if (warp_ >= block_.input_tiles()) return wait();
    const bool norm = in_.norm_weight != nullptr;
    visit_float(in_.dtype, [&]<class T>(T) {
      if (!in_.aligned) return stage<T, false, 1>(norm, wait);
      norm ? stage<T, true, 2>(true, wait) : stage<T, true, 4>(false, wait);
    });
  }

 private:
  /// The address and column of a lane's eight values of one tile.
  struct Source {
    const std::byte* values;
    int column;
  };

  __device__ Source find(int tile) const {
    const MatvecParams& p = block_.p;
    const int row = tile / p.plan.slab_tiles;
    const int column = (tile - row * block_.slab_tiles()) * kTileCols + lane_ * Run::kCols;
    const int64_t element = (block_.token * p.plan.summed.value() + row) * in_.stride +
                            block_.first_use % p.plan.inputs * p.routing.input_stride + column;
    return {static_cast<const std::byte*>(in_.x) + element * size_of(in_.dtype), column};
  }

  /// Each round reads `InFlight` tiles in one trip to L2.
  template <class T, bool Aligned, int InFlight, class Wait>
  __device__ __forceinline__ void stage(bool norm, Wait wait) const {
    wait();
    Source source = first_;
#pragma unroll 1
    for (int first = warp_; first < block_.input_tiles();
         source = find(first += InFlight * kWarps)) {
      Packed<T> values[InFlight];
      Packed<float> weights[InFlight];
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        if (i > 0 && first + i * kWarps >= block_.input_tiles()) break;
        if (i > 0) source = find(first + i * kWarps);
        __builtin_assume(__isGlobal(source.values));
        values[i] = load_run<Aligned>(reinterpret_cast<const T*>(source.values), 0,
                                      in_.cols - source.column);
        if (norm) weights[i] = load_run<Aligned>(in_.norm_weight, source.column, in_.cols);
      }
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        convert(first + i * kWarps, Run(values[i]), norm, weights[i]);
        if (first + (i + 1) * kWarps >= block_.input_tiles()) return;
      }
    }
  }

  __device__ void convert(int tile, Run values, bool norm, const Packed<float>& weights) const {
    const ConvertedTile converted = convert_tile(values, norm, weights);
    reinterpret_cast<uint4*>(block_.activations(tile))[lane_] = converted.values;
    if (lane_ != 0) return;
    block_.tile_scales()[tile] = converted.scale;
    if (norm) block_.tile_squares()[tile] = converted.squares;
  }

  const Block& block_;
  const Input& in_;
  int warp_;
  int lane_;
  Source first_{};
};

/// Computes the RMS norm's factor. One warp calls this, once the activations are staged.
__device__ inline void find_norm_factor(const Block& block, int lane) {
  float factor = 1;
  if (block.p.in.norm_weight != nullptr) {
    double squares = 0;
#pragma unroll 1
    for (int tile = lane % 4; tile < block.slab_tiles(); tile += 4)
      squares += block.tile_squares()[tile];
    factor = norm_factor(block.p.in, warp_sum<4>(squares));
  }
  block.choices().factors[lane] = block.is_slots() && block.choices().ids[lane] < 0 ? 0 : factor;
}

/// Writes the ids of the block's experts to shared memory. One warp calls this.
__device__ inline void choose_experts(const Block& block, int lane) {
  const RouteArgs& route = block.p.route;
  int32_t own = -1;
  if (route.logits.rank == 0) {
    if (lane < block.plan.uses) own = block.p.routing.expert(block.token, block.first_use + lane);
  } else {
    own = choose_for_lanes(route, block.token, lane, block.plan.uses);
  }
  block.choices().ids[lane] = own;
}

/// Writes the experts' routing weights to shared memory. In a `kSum` kernel, the warp that chose
/// the experts calls this.
__device__ inline void weigh_experts(const Block& block, int lane) {
  const RouteArgs& route = block.p.route;
  auto& [ids, weights] = block.choices();
  if (route.logits.rank > 0) return cuda::weigh_experts(route, block.token, lane, ids, weights);
  weights[lane] = ids[lane] >= 0 ? row_of<float>(route.weights, block.token)[lane] : 0;
}

/// Writes the chosen ids and weights to the route's tensors, in a token's first block. The warp
/// that chose the experts calls this, once the previous kernel has ended.
__device__ inline void store_choices(const Block& block, int lane) {
  const RouteArgs& route = block.p.route;
  if (route.logits.rank == 0 || block.rank > 0 || block.is_spare || lane >= block.plan.uses) return;
  row_of<int32_t>(route.ids, block.token)[lane] = block.choices().ids[lane];
  row_of<float>(route.weights, block.token)[lane] = block.choices().factors[lane];
}

}  // namespace qmill::cuda::matvec
