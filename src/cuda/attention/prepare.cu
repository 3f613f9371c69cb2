// The first half of prefill: norm and RoPE, keys and values into the cache, and queries into the
// workspace. Bound by memory. A block takes a token, and each warp the heads of one KV head at a
// time, which share its sines and cosines.

#include "cuda/attention/head_preparer.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace qmill::cuda::attention {
namespace {

constexpr int kMaxWarps = 4;
/// The heads that a warp reads before it waits for the first.
constexpr int kHeadsInFlight = 6;

template <class T, int Dim>
__global__ void __launch_bounds__(32 * kMaxWarps) prepare_kernel(const __grid_constant__ Params p) {
  ptx::griddep_launch_dependents();
  HeadPreparer<T, Dim> preparer(p);
  ptx::griddep_wait();

  const int token = blockIdx.x;
  const auto [sequence, position, alone] = p.batch.place(token);
  if (position < 0) {
    for (int col = threadIdx.x; col < p.cache.kv_heads * p.group * p.head_dim; col += blockDim.x) {
      store(p.out, token * p.out.stride + col, 0);
    }
    return;
  }
  if (alone && p.decodes()) return;

  const int page = p.batch.page(sequence, position);
  preparer.set_position(position);

  const int members = kFirstQueryMember + p.group;
  for (int kv_head = threadIdx.x / 32; kv_head < p.cache.kv_heads; kv_head += blockDim.x / 32) {
    uint16_t* queries = p.queries + int64_t{p.query_row(kv_head, token)} * p.cache.width;
    for (int first = 0; first < members; first += kHeadsInFlight) {
      typename HeadPreparer<T, Dim>::Bits heads[kHeadsInFlight];
#pragma unroll
      for (int i = 0; i < kHeadsInFlight; ++i) {
        if (first + i < members) heads[i] = preparer.read(token, kv_head, first + i);
      }
#pragma unroll
      for (int i = 0; i < kHeadsInFlight; ++i) {
        const int member = first + i;
        if (member >= members) break;
        uint16_t* row = member >= kFirstQueryMember
                            ? queries + (member - kFirstQueryMember) * p.cache.width
                            : cache_slot(p.cache, member, page, kv_head, position);
        const int width = row != nullptr ? p.cache.width : 0;
        preparer.finish(heads[i], member, [&](int channel, uint16_t bits) {
          if (channel < width) row[channel] = bits;
        });
      }
    }
  }
}

}  // namespace

void prepare(const DeviceContext& ctx, const Params& params) {
  const LaunchShape shape{.grid = dim3(params.batch.tokens),
                          .block = dim3(32 * std::min(params.cache.kv_heads, kMaxWarps))};
  with_type_and_dim(
      params, [&]<class T, int Dim>() { launch(ctx, prepare_kernel<T, Dim>, shape, params); });
}

}  // namespace qmill::cuda::attention
