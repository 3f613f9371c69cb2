// Copies heads among tensors and caches. Bound by latency. A block takes a token, and each warp one
// head at a time, through fp32 in shared memory.

#include "cuda/attention/attention.h"
#include "cuda/attention/quantized_rows.cuh"
#include "cuda/launch.cuh"

namespace qmill::attn {
namespace {

constexpr int kWarps = 8;

__device__ float read_quantized(const uint8_t* group, kv::Group layout, int slot, int channel) {
  const int block = channel / kv::kBlockChannels;
  const int index = channel % kv::kBlockChannels;
  const float scale = reinterpret_cast<const float&>(group[kv::Group::scale(slot)]);
  const uint8_t* codes = group + layout.codes(slot, block);
  if (layout.type != KvType::kNvfp4) return kv::decode(layout.type, codes[index]) * scale;
  return kv::E2M1::decode(codes[index / 2] >> index % 2 * 4 & 15) *
         (kv::E4M3::decode(group[layout.block_scale(slot, block)]) * scale);
}

/// Fills `staging` with a head, and zeros after it.
template <int Dim>
__device__ void read_head(const HeadRows& rows, HeadPlaces::Place at, int head,
                          float (&staging)[Dim]) {
  constexpr int kLaneChannels = Dim / 32;
  const int channels = rows.has(at.outer) ? rows.dim : 0;
  const auto fill = [&](auto read) {
    float values[kLaneChannels];
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      const int channel = 32 * i + threadIdx.x % 32;
      values[i] = channel < channels ? read(channel) : 0;
    }
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) staging[32 * i + threadIdx.x % 32] = values[i];
  };
  const std::byte* row = rows.row(at.outer, at.token, head);
  if (rows.quantized()) {
    const auto* group = reinterpret_cast<const uint8_t*>(rows.group(at.outer, at.token, head));
    fill([&](int channel) {
      return read_quantized(group, {rows.encoding}, at.token % kv::Group::kTokens, channel);
    });
  } else if (rows.type == DType::kF32) {
    fill([&](int channel) { return reinterpret_cast<const float*>(row)[channel]; });
  } else {
    fill([&](int channel) {
      return to_float(rows.type, reinterpret_cast<const uint16_t*>(row)[channel]);
    });
  }
}

/// The Hadamard transform, if there is one. It is its own inverse.
__device__ void mix(const Preparation& steps, float* head) {
  for (int distance = 0; distance < steps.mixed_pairs; distance = max(1, 2 * distance)) {
    for (int pair = threadIdx.x % 32; pair < steps.rotated_pairs; pair += 32)
      steps.mix(head, pair, distance);
    __syncwarp();
  }
}

/// Applies RoPE to a head in shared memory. `turns` holds each pair's cosine and sine.
__device__ void rotate(const Transfer& p, const float2* turns, float* head) {
  const Preparation& steps = p.preparation;
  if (p.turns_again()) mix(steps, head);
  for (int pair = threadIdx.x % 32; pair < steps.rotated_pairs; pair += 32) {
    const auto [first, second] = pair_channels(steps.pairing, steps.rotated_pairs, pair);
    const float2 x = {head[first], head[second]};
    head[first] = x.x * turns[pair].x - x.y * turns[pair].y;
    head[second] = x.y * turns[pair].x + x.x * turns[pair].y;
  }
  __syncwarp();
  mix(steps, head);
}

template <int Dim>
__global__ void __launch_bounds__(32 * kWarps, ptx::resident_blocks(32 * kWarps, 1024 / Dim))
    transfer_kernel(const __grid_constant__ Transfer p) {
  static_assert(Dim / 2 <= 32 * kWarps, "A thread works out the angle of one pair");
  __shared__ __align__(8) float heads[kWarps][Dim];
  __shared__ float2 turns[Dim / 2];
  ptx::griddep_wait();
  const Preparation& steps = p.preparation;
  const int token = blockIdx.x;
  const int lane = threadIdx.x % 32;
  if (const int pair = threadIdx.x; pair < steps.rotated_pairs) {
    const float angle = steps.radians(steps.frequencies[pair], pair, token, 0);
    turns[pair] = {steps.amplitude * __cosf(angle), steps.amplitude * __sinf(angle)};
  }
  __syncthreads();

  float(&staging)[Dim] = heads[threadIdx.x / 32];
  for (int item = threadIdx.x / 32; item < p.members * p.heads; item += kWarps) {
    const int member = item >= p.heads ? kValueMember : kKeyMember;
    const int head = item - member * p.heads;
    const HeadRows& source = p.from.rows[member];
    const HeadRows& target = p.to.rows[member];
    const auto from = p.from.place(token, head);
    const auto to = p.to.place(token, head);
    if (!target.has(to.outer)) continue;
    std::byte* group = target.group(to.outer, to.token, head);
    const int slot = to.token % kv::Group::kTokens;
    if (p.keeps_codes(member)) {
      if (lane >= source.dim / kv::kBlockChannels) continue;
      copy_codes({source.encoding}, lane,
                 source.has(from.outer) ? source.group(from.outer, from.token, head) : nullptr,
                 from.token % kv::Group::kTokens, group, slot);
      continue;
    }

    __syncwarp();
    read_head(source, from, head, staging);
    __syncwarp();
    if (p.rotates(member)) rotate(p, turns, staging);
    if (target.quantized()) {
      quantize_head<Dim>(staging, {target.encoding}, target.dim, steps.fixed_scales[member], group,
                         slot);
      continue;
    }
    std::byte* row = target.row(to.outer, to.token, head);
    for (int channel = lane; channel < target.dim; channel += 32)
      store(row, target.type, channel, staging[channel]);
  }
}

}  // namespace
}  // namespace qmill::attn

void qmill::cuda::transfer(const DeviceContext& ctx, const attn::Transfer& transfer) {
  constexpr int kUsual = kMaxHeadDim / 2;
  // A cache pads heads to a multiple of 16 at most, so both ends fit if one does.
  const bool usual = transfer.to.rows[attn::kKeyMember].dim <= kUsual;
  launch(ctx, usual ? attn::transfer_kernel<kUsual> : attn::transfer_kernel<kMaxHeadDim>,
         {.grid = dim3(transfer.tokens), .block = dim3(32 * attn::kWarps)}, transfer);
}
