// Bias, norm and RoPE, then keys and values into the cache, and queries or all heads into a tensor.
// Bound by memory. A block takes a token, and each warp the heads of one KV head at a time, which
// share its sines and cosines.

#include "cuda/attention/attention.h"
#include "cuda/attention/head_preparer.cuh"
#include "cuda/attention/octets.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace qmill::attn {
namespace {

constexpr int kMaxWarps = 4;
constexpr int kLineBytes = 128;
/// The heads that a warp reads before it waits for the first.
constexpr int kHeadsInFlight = 6;

/// A warp's work on one token.
template <int Dim>
struct RowTask {
  using Head = HeadPreparer<Dim>::Head;

  const RowPass& p;
  const HeadPreparer<Dim>& preparer;
  float (&staging)[Dim];
  int row;
  int position;
  int page;
  float scale;

  __device__ void prepare(int kv_head) const {
    const int members = kFirstQueryMember + p.group;
    for (int first = 0; first < members; first += kHeadsInFlight) {
      typename HeadPreparer<Dim>::Bits bits[kHeadsInFlight];
#pragma unroll
      for (int i = 0; i < kHeadsInFlight; ++i) {
        if (first + i < members) bits[i] = preparer.read(preparer.source(row, kv_head, first + i));
      }
#pragma unroll
      for (int i = 0; i < kHeadsInFlight; ++i) {
        if (first + i >= members) break;
        finish(preparer.widen(bits[i]), kv_head, first + i, i >= kFirstQueryMember || first > 0);
      }
    }
  }

  /// `query` follows from `member`, and lets the compiler drop most copies of `append`.
  __device__ void finish(Head head, int kv_head, int member, bool query) const {
    const int index = qkv_head(p, kv_head, member);
    const bool key = !query && member == kKeyMember;
    if (p.bias != nullptr) {
      const float* bias = p.bias + index * p.bias_stride;
      preparer.for_each(head, p.queries.dim, [&](int channel, float& x) { x += bias[channel]; });
    }
    if (query || key) preparer.normalize(head, key);
    const Head unrotated = head;
    if (query || key) {
      preparer.rotate(head, key);
      preparer.mix(head);
    }
    if (!query) append(p.caches_unrotated ? Head(unrotated) : Head(head), kv_head, member);
    if (query || index < p.prepared.heads) give(head, p.prepared.row(row, 0, index));
  }

  __device__ void append(const Head& head, int kv_head, int member) const {
    if (p.keys.quantized()) {
      preparer.quantize(head, member, page, position, kv_head, staging, [](int, uint32_t) {});
    } else if (uint16_t* target = preparer.cache_row(member, page, position, kv_head)) {
      preparer.round(head, p.keys.type, [&](int channel, uint16_t value) {
        if (channel < p.keys.dim) target[channel] = value;
      });
    }
  }

  __device__ void give(Head& head, std::byte* target) const {
    with_element(p.prepared_type, [&]<class T>(T) {
      preparer.for_each(head, p.prepared.dim, [&](int channel, float x) {
        reinterpret_cast<T*>(target)[channel] = narrow<T>(x * scale);
      });
    });
  }
};

__device__ void prefetch_row(const RowPass& p, int row) {
  const int head_bytes = p.queries.dim * size_of(p.queries.type);
  for (int head = threadIdx.x; head < p.queries.heads + 2 * p.keys.heads; head += blockDim.x) {
    for (int offset = 0; offset < head_bytes; offset += kLineBytes)
      ptx::prefetch_l2(p.queries.row(row, 0, head) + offset);
  }
}

__device__ void clear_row(const HeadRows& out, int row) {
  const int head_bytes = out.dim * size_of(out.type);
  for (int head = 0; head < out.heads; ++head) {
    for (int offset = threadIdx.x; offset < head_bytes; offset += blockDim.x)
      out.row(row, 0, head)[offset] = std::byte{0};
  }
}

template <int Dim>
__global__ void __launch_bounds__(32 * kMaxWarps)
    prepare_kernel(const __grid_constant__ RowPass p) {
  __shared__ __align__(8) float staging[kMaxWarps][Dim];
  ptx::griddep_launch_dependents();
  HeadPreparer<Dim> preparer(p, p.preparation);
  ptx::griddep_wait();

  const int row = blockIdx.x;
  const int warp = threadIdx.x / 32;
  prefetch_row(p, row);  // It is on its way while its place is looked up.
  const TokenPlace place = place_of_row(p.batch, row);
  if (place.position < 0) return clear_row(p.out, row);
  if (place.sequence.queries.tokens < p.min_tokens) return;

  const int page = p.batch.key_outer(place.sequence, place.position);
  const float scale = p.scale != nullptr ? *p.scale : 1;
  preparer.set_position(p, place, row);
  const RowTask<Dim> task{p, preparer, staging[warp], row, place.position, page, scale};
  for (int kv_head = warp; kv_head < p.keys.heads; kv_head += blockDim.x / 32)
    task.prepare(kv_head);
}

}  // namespace
}  // namespace qmill::attn

void qmill::cuda::prepare_rows(const DeviceContext& ctx, const attn::RowPass& pass) {
  const LaunchShape shape{.grid = dim3(pass.queries.tokens),
                          .block = dim3(32 * std::min(pass.keys.heads, attn::kMaxWarps))};
  attn::with_dim<kMaxHeadDim>(
      pass.queries.dim, [&]<int Dim>() { launch(ctx, attn::prepare_kernel<Dim>, shape, pass); });
}
