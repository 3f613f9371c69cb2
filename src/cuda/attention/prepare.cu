// Applies bias, norm and RoPE, appends the keys and values to the cache, and writes the queries or
// all heads to a tensor. Bound by memory. A block takes a token, whose heads share their sines and
// cosines. A lane holds sixteen channels, so a warp takes several heads of one kind at a time.

#include "cuda/attention/attention.h"
#include "cuda/attention/head_preparer.cuh"
#include "cuda/attention/octets.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/tile/floats.cuh"

namespace qmill::attn {
namespace {

constexpr int kMinWarps = 2;
constexpr int kMaxWarps = 4;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kLineBytes = 128;

template <int Dim>
constexpr int kHeadLanes = Dim / 2 / kOctet;
template <int Dim>
constexpr int kWarpHeads = 32 / kHeadLanes<Dim>;

/// Loads and stores a lane's channels as two runs of eight, unless the rotated channels end in the
/// middle of a lane's.
template <int Dim>
class OctetPreparer : public HeadPreparer<Dim, kHeadLanes<Dim>> {
 public:
  using Base = HeadPreparer<Dim, kHeadLanes<Dim>>;
  using Head = Base::Head;
  using Base::Base;

  template <class T>
  __device__ Head load(const T* from) const {
    Head head{};
    const int dim = this->p_.queries.dim;
    if (!this->has_runs()) {
      this->for_each(head, dim,
                     [&](int channel, float& x) { x = static_cast<float>(from[channel]); });
      return head;
    }
    const Packed<T> packed[] = {
        Packed<T>::load(from + this->run_start(0), dim - this->run_start(0)),
        Packed<T>::load(from + this->run_start(1), dim - this->run_start(1))};
    Octet octets[2];
    packed[0].widen(octets[0]);
    packed[1].widen(octets[1]);
#pragma unroll
    for (int k = 0; k < 2 * kOctet; ++k)
      head.pairs[k / 2][k % 2] =
          this->apart() ? octets[k % 2][k / 2] : octets[k / kOctet][k % kOctet];
    return head;
  }

  __device__ void store(Head head, std::byte* to, Element type, int dim) const {
    if (!this->has_runs()) {
      return with_element(type, [&]<class T>(T) {
        this->for_each(head, dim, [&](int channel, float x) {
          reinterpret_cast<T*>(to)[channel] = narrow<T>(x);
        });
      });
    }
    Octet octets[2];
#pragma unroll
    for (int k = 0; k < 2 * kOctet; ++k)
      octets[k / kOctet][k % kOctet] =
          this->apart() ? head.pairs[k % kOctet][k / kOctet] : head.pairs[k / 2][k % 2];
    with_element(type, [&]<class T>(T) {
#pragma unroll
      for (int j = 0; j < 2; ++j)
        store_octet(reinterpret_cast<T*>(to) + this->run_start(j), dim - this->run_start(j),
                    octets[j]);
    });
  }
};

/// A warp's work on one token.
template <int Dim>
struct RowTask {
  using Head = OctetPreparer<Dim>::Head;

  const RowPass& p;
  const OctetPreparer<Dim>& preparer;
  float (&staging)[kWarpHeads<Dim>][Dim];
  int row;
  int position;
  int page;
  float scale;

  __device__ int heads(int member) const {
    if (member == kFirstQueryMember) return p.queries.heads;
    return p.appends ? p.keys.heads : 0;
  }

  /// Prepares the warp's heads of one kind from `first` on. Lanes beyond the last head repeat it.
  __device__ void prepare(int member, int first) const {
    const int own = first + threadIdx.x % 32 / kHeadLanes<Dim>;
    const bool exists = own < heads(member);
    const int index =
        (member == kFirstQueryMember ? 0 : qkv_head(p, 0, member)) + min(own, heads(member) - 1);
    Head head;
    cuda::visit_float(p.queries.type, [&]<class T>(T) {
      head = preparer.load(reinterpret_cast<const T*>(p.queries.row(row, 0, index)));
    });
    if (p.bias != nullptr) {
      const Head bias = preparer.load(p.bias + index * p.bias_stride);
#pragma unroll
      for (int k = 0; k < 2 * kOctet; ++k) head.pairs[k / 2][k % 2] += bias.pairs[k / 2][k % 2];
    }
    if (const float* weights = p.preparation.norm_weights(member))
      preparer.normalize(head, preparer.load(weights));

    // The cache gets the head either before or after RoPE. With this loop, `append` is inlined only
    // once.
    const bool appends = member != kFirstQueryMember && p.keys.has(page);
#pragma unroll 1
    for (bool turned = !p.caches_unrotated;; turned = true) {
      if (turned && member != kValueMember) {
        preparer.rotate(head, member == kKeyMember);
        preparer.mix(head);
      }
      if (appends && turned != p.caches_unrotated) append(head, member, first, exists ? own : -1);
      if (turned) break;
    }
    if (!exists || index >= p.prepared.heads) return;
#pragma unroll
    for (int k = 0; k < 2 * kOctet; ++k) head.pairs[k / 2][k % 2] *= scale;
    preparer.store(head, p.prepared.row(row, 0, index), p.prepared_type, p.prepared.dim);
  }

  __device__ void append(Head& head, int member, int first, int own) const {
    if (p.keys.quantized()) {
      preparer.stage(head, staging[threadIdx.x % 32 / kHeadLanes<Dim>]);
#pragma unroll 1
      for (int i = 0; i < min(kWarpHeads<Dim>, p.keys.heads - first); ++i) {
        preparer.quantize(staging[i], member,
                          preparer.cache_group(member, page, position, first + i),
                          position % kv::Group::kTokens);
      }
    } else if (own >= 0) {
      auto* target = reinterpret_cast<std::byte*>(preparer.cache_row(member, page, position, own));
      preparer.store(head, target, p.keys.type == DType::kF16 ? Element::kF16 : Element::kBF16,
                     p.keys.dim);
    }
  }
};

__device__ void prefetch_row(const RowPass& p, int row) {
  const int head_bytes = p.queries.dim * size_of(p.queries.type);
  const int heads = p.appends ? qkv_head(p, p.keys.heads, kValueMember) : p.queries.heads;
  for (int head = threadIdx.x; head < heads; head += blockDim.x) {
    for (int offset = 0; offset < head_bytes; offset += kLineBytes)
      ptx::prefetch_l2(p.queries.row(row, 0, head) + offset);
  }
}

template <int Dim>
__global__ void __launch_bounds__(32 * kMaxWarps, kBlocksPerMultiprocessor)
    prepare_kernel(const __grid_constant__ RowPass p) {
  __shared__ __align__(8) float staging[kMaxWarps][kWarpHeads<Dim>][Dim];
  ptx::griddep_launch_dependents();
  OctetPreparer<Dim> preparer(p, p.preparation);
  ptx::griddep_wait();

  const int row = blockIdx.x;
  prefetch_row(p, row);  // The row loads while its position is looked up.
  const TokenPlace place = place_of_row(p.batch, row);
  if (place.position < 0) return clear_row(p.out, row);
  if (place.sequence.queries.tokens < p.min_tokens) return;

  const int page = p.batch.key_outer(place.sequence, place.position);
  const float scale = p.scale != nullptr ? *p.scale : 1;
  preparer.set_position(p, place, row);
  const int warp = cuda::warp_index();
  const RowTask<Dim> task{p, preparer, staging[warp], row, place.position, page, scale};
  int first = warp * kWarpHeads<Dim>;
#pragma unroll 1
  for (int member = kKeyMember; member <= kFirstQueryMember;) {
    if (first < task.heads(member)) {
      task.prepare(member, first);
      first += blockDim.x / kHeadLanes<Dim>;
    } else {
      first -= round_up(task.heads(member++), kWarpHeads<Dim>);
    }
  }
}

}  // namespace
}  // namespace qmill::attn

void qmill::cuda::prepare_rows(const DeviceContext& ctx, const attn::RowPass& pass) {
  // Each warp computes its token's angles again, so a token gets more warps only to fill the GPU.
  const int room = attn::kMaxWarps * attn::kBlocksPerMultiprocessor * ctx.info().multiprocessors;
  const int warps = std::clamp(room / pass.queries.tokens, attn::kMinWarps, attn::kMaxWarps);
  const LaunchShape shape{.grid = dim3(pass.queries.tokens), .block = dim3(32 * warps)};
  attn::with_dim<kMaxHeadDim>(
      pass.queries.dim, [&]<int Dim>() { launch(ctx, attn::prepare_kernel<Dim>, shape, pass); });
}
