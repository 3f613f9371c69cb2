// The first half of prefill: norm and RoPE, keys and values into the cache, and queries into the
// workspace. Bound by memory. A block takes a token, and each warp the heads of one KV head at a
// time, which share its sines and cosines.

#include "cuda/attention/head_preparer.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace qmill::attn {
namespace {

constexpr int kMaxWarps = 4;
constexpr int kLineBytes = 128;
/// The heads that a warp reads before it waits for the first.
constexpr int kHeadsInFlight = 6;

template <int Dim>
__global__ void __launch_bounds__(32 * kMaxWarps)
    prepare_kernel(const __grid_constant__ PrepareParams p) {
  __shared__ __align__(8) float staging[kMaxWarps][Dim];
  ptx::griddep_launch_dependents();
  HeadPreparer<Dim> preparer(p, p.preparation);
  ptx::griddep_wait();

  const int row = blockIdx.x;
  const int warp = threadIdx.x / 32;
  // The row is on its way while its place is looked up.
  const std::byte* source = p.queries.row(row, 0, 0);
  const int64_t row_bytes = (p.queries.heads + 2 * p.keys.heads) * p.queries.head_stride;
  for (int64_t offset = kLineBytes * threadIdx.x; offset < row_bytes;
       offset += kLineBytes * blockDim.x) {
    ptx::prefetch_l2(source + offset);
  }
  const auto [sequence, position] = place_of_row(p.batch, row);
  if (position < 0) {
    for (int col = threadIdx.x; col < p.out.heads * p.out.dim; col += blockDim.x) {
      store(p.out.row(row, 0, 0), p.out.type, col, 0);
    }
    return;
  }
  if (sequence.queries.tokens < p.min_tokens) return;

  const int page = p.batch.key_outer(sequence, position);
  preparer.set_position(row, position);

  const int members = kFirstQueryMember + p.group;
  for (int kv_head = warp; kv_head < p.keys.heads; kv_head += blockDim.x / 32) {
    for (int first = 0; first < members; first += kHeadsInFlight) {
      typename HeadPreparer<Dim>::Bits bits[kHeadsInFlight];
#pragma unroll
      for (int i = 0; i < kHeadsInFlight; ++i) {
        if (first + i < members) bits[i] = preparer.read(preparer.source(row, kv_head, first + i));
      }
#pragma unroll
      for (int i = 0; i < kHeadsInFlight; ++i) {
        const int member = first + i;
        if (member >= members) break;
        auto head = preparer.transform(bits[i], member);
        preparer.mix(head, member);
        const bool cached = i < kFirstQueryMember && first == 0;
        if (cached && p.keys.quantized()) {
          preparer.quantize(head, i, page, position, kv_head, staging[warp], [](int, uint32_t) {});
          continue;
        }
        uint16_t* target =
            cached
                ? preparer.cache_row(i, page, position, kv_head)
                : reinterpret_cast<uint16_t*>(p.prepared.row(row, 0, qkv_head(p, kv_head, member)));
        const int channels = target != nullptr ? p.prepared.dim : 0;
        preparer.round(head, p.prepared.type, [&](int channel, uint16_t value) {
          if (channel < channels) target[channel] = value;
        });
      }
    }
  }
}

}  // namespace

void launch_prepare(const cuda::DeviceContext& ctx, const Plan& plan, const PrepareParams& params) {
  const cuda::LaunchShape shape{.grid = dim3(params.queries.tokens),
                                .block = dim3(32 * std::min(params.keys.heads, kMaxWarps))};
  with_dim<kMaxHeadDim>(plan, [&]<int Dim>() { launch(ctx, prepare_kernel<Dim>, shape, params); });
}

}  // namespace qmill::attn
