// Edits, masks and log-probabilities of logits. Each is bound by latency.
#include "cuda/sample/logits.h"

#include "base/has_index.h"
#include "base/integer.h"
#include "base/ranked.h"
#include "base/rows.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/sample/block_select.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda {
namespace {

constexpr int kThreads = 256;

/// A thread for each edit.
__global__ void edit_logits_kernel(const __grid_constant__ EditLogitsArgs p) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i >= p.edits.shape[0]) return;
  const int32_t* words = row_of<int32_t>(p.edits, i);
  const LogitEdit edit{words[0], words[1], __int_as_float(words[2]), __int_as_float(words[3])};
  if (!has_index(p.logits, 0, edit.row) || !has_index(p.logits, 1, edit.token)) return;
  float& logit = row_of<float>(p.logits, edit.row)[edit.token];
  logit = edit.apply(logit);
}

/// `blockIdx.x` selects the mask. A warp fetches 32 words with one load, since they may lie in host
/// memory, and then writes the 32 logits of each word with one coalesced store.
__global__ void mask_logits_kernel(const __grid_constant__ MaskLogitsArgs p) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  const int32_t* mask = row_of<int32_t>(p.masks, blockIdx.x);
  const int lane = threadIdx.x % 32;
  const int64_t word = int64_t{blockIdx.y} * kThreads + threadIdx.x;
  const int32_t row = mask[0];
  const int32_t own_bits = 1 + word < p.masks.shape[1] ? mask[1 + word] : 0;
  if (!has_index(p.logits, 0, row)) return;
  for (int i = 0; i < 32; ++i) {
    const int64_t token = (word - lane + i) * 32 + lane;
    const bool allowed = __shfl_sync(kAllLanes, own_bits, i) >> lane & 1;
    if (!allowed && token < p.logits.shape[1]) row_of<float>(p.logits, row)[token] = -INFINITY;
  }
}

/// A block for each row. Thread t owns every 1024th token from t, and knows the best of them that
/// has not been listed. When that one is listed, the whole block searches t's tokens for the next.
__global__ void __launch_bounds__(BlockSelect::kThreads)
    log_probabilities_kernel(const __grid_constant__ LogprobArgs p) {
  constexpr int kOwners = BlockSelect::kThreads;
  __shared__ BlockSelect block;
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  const int64_t row = blockIdx.x;
  const int wanted = min(*row_of<int32_t>(p.alternatives, row), static_cast<int>(p.ids.shape[1]));
  if (wanted < 0) return;
  const float* logits = row_of<float>(p.logits, row);
  const auto vocab = static_cast<int>(p.logits.shape[1]);

  Ranked own_best = 0;
#pragma unroll 8
  for (int token = threadIdx.x; token < vocab; token += kOwners) {
    own_best = max(own_best, ranked(logits[token], token));
  }
  const float best = value_of(key_in(block.max(own_best)));
  float total = 0;
#pragma unroll 8
  for (int token = threadIdx.x; token < vocab; token += kOwners) {
    total += __expf(logits[token] - best);
  }
  const float log_total = logf(block.sum(total));

  float* out = row_of<float>(p.logprobs, row);
  if (threadIdx.x == 0) {
    const int32_t token = *row_of<int32_t>(p.tokens, row);
    out[0] = has_index(p.logits, 1, token) ? logits[token] - best - log_total : NAN;
  }
  for (int i = 0; i < wanted; ++i) {
    const Ranked listed = block.max(own_best);
    const int owner = index_in(listed) % kOwners;
    if (threadIdx.x == 0) {
      row_of<int32_t>(p.ids, row)[i] = index_in(listed);
      out[1 + i] = value_of(key_in(listed)) - best - log_total;
    }
    Ranked next = 0;
    for (int token = owner + threadIdx.x * kOwners; token < vocab; token += kOwners * kOwners) {
      const Ranked candidate = ranked(logits[token], token);
      if (candidate < listed) next = max(next, candidate);
    }
    next = block.max(next);
    if (threadIdx.x == owner) own_best = next;
  }
}

}  // namespace

void edit_logits(const DeviceContext& ctx, const EditLogitsArgs& args) {
  launch(ctx, edit_logits_kernel,
         {.grid = dim3(ceil_div(args.edits.shape[0], kThreads)), .block = kThreads}, args);
}

void mask_logits(const DeviceContext& ctx, const MaskLogitsArgs& args) {
  const dim3 grid(args.masks.shape[0], ceil_div(args.masks.shape[1] - 1, kThreads));
  launch(ctx, mask_logits_kernel, {.grid = grid, .block = kThreads}, args);
}

void log_probabilities(const DeviceContext& ctx, const LogprobArgs& args) {
  launch(ctx, log_probabilities_kernel,
         {.grid = dim3(args.logits.shape[0]), .block = BlockSelect::kThreads}, args);
}

}  // namespace qmill::cuda
