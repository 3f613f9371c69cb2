// Attention on f32 inputs, in full precision and without tensor cores.
//
// A warp takes one query and up to 256 channels of its output. Of each 32 keys, a lane scores one,
// and then adds all their values in its own channels.

#include <functional>

#include "cuda/attention/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace qmill::attn {
namespace {

constexpr int kLaneChannels = kMaxSliceChannels / 32;

__device__ const float* floats(const std::byte* row) { return reinterpret_cast<const float*>(row); }

template <class Combine>
__device__ float across_lanes(float value, Combine combine) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

__global__ void __launch_bounds__(32 * kScalarRows, 4)
    scalar_kernel(const __grid_constant__ TileParams p) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  const int lane = threadIdx.x % 32;
  const int row = threadIdx.x / 32;
  const QueryTile tile = p.tiling.tile(p, blockIdx.x);
  if (row >= p.tiling.rows(tile)) return;
  const Query query = p.tiling.query(tile, row);
  const auto [index, queries, keys] = tile.sequence;
  const float* q = floats(p.queries.row(queries.outer, query.token, query.head));
  const int first_channel = tile.first_channel + lane;

  float max = -FLT_MAX;
  float sum = 0;
  float out[kLaneChannels] = {};
  const KeyChunks<32> chunks(p.visibility, query.position, query.position, query.keys);
  for (int chunk = 0; chunk < chunks.count(); ++chunk) {
    const int start = chunks.start(chunk);
    const auto visible = p.visibility.bits<uint32_t>(query, start);
    float exponent = -INFINITY;
    if ((visible >> lane & 1) != 0) {
      const float* k = floats(p.keys.row(keys.outer, start + lane, tile.kv_head));
      float dot = 0;
      for (int channel = 0; channel < p.keys.dim; ++channel) dot += q[channel] * k[channel];
      exponent = p.scoring.exponent(query, start + lane, dot);
    }
    const float previous = max;
    max = fmaxf(max, across_lanes(exponent, [](float a, float b) { return fmaxf(a, b); }));
    const float weight = exp2f(exponent - max);
    const float shrink = exp2f(previous - max);
    sum = sum * shrink + across_lanes(weight, std::plus());
#pragma unroll
    for (float& value : out) value *= shrink;

    for (uint32_t rest = visible; rest != 0; rest &= rest - 1) {
      const int key = __ffs(rest) - 1;
      const float key_weight = __shfl_sync(kAllLanes, weight, key);
      const float* v = floats(p.values.row(keys.outer, start + key, tile.kv_head)) + first_channel;
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        if (first_channel + 32 * i < p.values.dim) out[i] += key_weight * v[32 * i];
      }
    }
  }

  const float factor =
      p.finish(queries.outer, query.token, query.head, max, sum, first_channel == 0, FastDivide());
  std::byte* target = p.out.row(queries.outer, query.token, query.head);
#pragma unroll
  for (int i = 0; i < kLaneChannels; ++i) {
    const int channel = first_channel + 32 * i;
    if (channel < p.out.dim) store(target, p.out.type, channel, out[i] * factor);
  }
}

}  // namespace

void launch_scalar(const cuda::DeviceContext& ctx, const Plan& plan, const TileParams& params) {
  launch(ctx, scalar_kernel, {.grid = dim3(plan.tile_blocks), .block = dim3(32 * kScalarRows)},
         params);
}

}  // namespace qmill::attn
