// The warpgroups of a wgmma attention block, which do its products and its softmax.
#pragma once

#include "cuda/attention/output_rows.cuh"
#include "cuda/attention/wgmma_block.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace qmill::attn::hopper {

/// A warpgroup's 64 rows of one tile after another.
template <class T, int Dim>
class Consumer {
 public:
  __device__ Consumer(const WgmmaParams& p, Shared<Dim>& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  __device__ void run() {
    if (!begin_tile()) return;
    if (group() == C::kGroups - 1) pass_turn();
    do {
      run_tiles();
    } while (tile().tokens > 0);
  }

 private:
  using C = Config<Dim>;
  using Word = std::conditional_t<C::kChunkKeys == 64, uint64_t, uint32_t>;
  using Baton = attn::Baton<32 * C::kConsumerWarps, C::kValueDim / 2>;

  /// Runs tiles until the work ends or the next tile resumes from a baton. The pipeline drains
  /// there, so that the block never waits for a baton while it still holds its own. Otherwise each
  /// block would wait for all blocks before it.
  __device__ void run_tiles() {
    if (tile().resumes) Baton(p_.relay, shared_.baton - p_.cluster).take(softmax_, out_);
    const int first_keys = issue_scores(await_keys());
    pass_turn();
    weigh<0>(first_keys);
    shrink_rows(out_, shrink_);

    while (true) {
      round_weights();
      // Larger heads have less softmax for each product, and no registers for a second loop.
      if (Dim <= 128 && p_.quick) run_plain_steps();
      const bool closes = last_step_;
      OutputRows rows;
      bool passes_on = false;
      bool more = true;
      if (closes) {
        passes_on = tile().passes_on;
        if (passes_on) {
          Baton(p_.relay, shared_.baton).write(softmax_);
        } else {
          rows = OutputRows(p_, tile().own, first_row(), softmax_);
        }
        more = begin_tile() && !tile().resumes;
      }
      if (more) {
        const int keys = issue_scores(await_keys());
        const int values = issue_values();
        pass_turn();
        if constexpr (C::kGroups == 2) {
          weigh<1>(keys);
          finish_values(values);
        } else {  // The softmax needs the registers of the previous weights.
          finish_values(values);
          weigh<0>(keys);
        }
      } else {
        finish_values(issue_values());
      }
      if (closes) {
        if (passes_on) {
          Baton(p_.relay, shared_.baton).pass(out_);
        } else {
          rows.store<T>(p_.out, out_);
        }
#pragma unroll
        for (float& value : out_) value = 0;
        if (!more) return;
      } else {
        shrink_rows(out_, shrink_);
      }
    }
  }

  /// Runs the tile's next steps for as long as they need no mask, which is most steps of a long
  /// tile.
  ///
  /// A warp is held up while it issues its products, so all else that it does in a step must fit in
  /// the other warpgroups' turns. This loop therefore has no options to test, and does not search
  /// for the scores' maximum unless their weights turn out too large.
  __device__ void run_plain_steps() {
    // Waiting for the next keys while the wgmmas run takes a register, which three warpgroups
    // cannot spare.
    constexpr bool kLooksEarly = C::kGroups == 2;
    for (bool plain = next_step_is_plain(); plain;) {
      last_step_ = shared_.steps[key_cursor_.stage].last;
      const int keys = issue_scores(key_cursor_.take());
      const int values = issue_values();
      pass_turn();
      if constexpr (kLooksEarly) plain = next_step_is_plain();
      finish_values(values);
      shared_.key_ring.release(keys, p_.cluster);
      ptx::pin(scores_);
      if (!weigh_by_known_max()) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          shrink_[half] = softmax_[half].update(scores_, half, p_.scoring.log2_scale);
        shrink_rows(out_, shrink_);
        round_weights();
      }
      if constexpr (!kLooksEarly) plain = next_step_is_plain();
    }
  }

  /// Whether the tile has another step, and that needs no mask. Waits for its keys.
  __device__ bool next_step_is_plain() {
    if (last_step_) return false;
    const Step<Dim>& step = shared_.steps[shared_.key_ring.peek(key_cursor_)];
    return !(step.masked | step.cut);
  }

  /// Makes the weights of plain scores relative to the maximum of the earlier steps. Returns false,
  /// and leaves the scores and the softmax as they were, if any row of the warp needs a new
  /// maximum.
  __device__ bool weigh_by_known_max() {
    // If a step adds more than this to a lane's sum, one of its weights exceeds what
    // `OnlineSoftmax` allows, and the maximum must be raised. Otherwise each weight is within the
    // range of fp16.
    constexpr float kLargestSum = C::kStepKeys / 4 * (1 << static_cast<int>(OnlineSoftmax::kSlack));
    float sums[2] = {softmax_[0].lane_sum, softmax_[1].lane_sum};
#pragma unroll
    for (int key = 0; key < C::kStepKeys; key += 16) {
      float weights[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float max = softmax_[half_of(i)].max;
        weights[i] = ptx::ex2_approx(fmaf(scores_[key / 2 + i], p_.scoring.log2_scale, -max));
        sums[half_of(i)] += weights[i];
      }
      to_operand<T>(weights_[key / 16], weights, 0);
      ptx::pin(weights_[key / 16]);
    }
    const auto fits = [&](int half) {
      const OnlineSoftmax& row = softmax_[half];
      return (sums[half] - row.lane_sum <= kLargestSum) & (fabsf(row.max) < row.kCoarse);
    };
    if (!__all_sync(kAllLanes, fits(0) & fits(1))) {
      // Rows beyond the tile hold garbage, which must not decide how the others are rounded.
      const int rows = p_.tiling.rows(tile().own) - first_row();
      const auto is_fine = [&](int half) { return fits(half) || lane_row(half) >= rows; };
      if (!__all_sync(kAllLanes, is_fine(0) && is_fine(1))) return false;
    }
    softmax_[0].lane_sum = sums[0];
    softmax_[1].lane_sum = sums[1];
    return true;
  }

  __device__ int group() const { return warp_ / 4; }
  __device__ int first_row() const { return 16 * warp_; }
  __device__ const Piece& tile() const { return shared_.tiles[query_stage_]; }
  __device__ Query query(int half) const {
    return p_.tiling.query(tile().own, first_row() + lane_row(half));
  }

  __device__ void await_turn() const { ptx::bar_sync(1 + group(), 2 * kGroupThreads); }
  __device__ void pass_turn() const {
    ptx::bar_arrive(group() == C::kGroups - 1 ? 1 : 2 + group(), 2 * kGroupThreads);
  }

  /// Releases the previous tile, if any, waits for the next, and returns whether there is one.
  __device__ bool begin_tile() {
    __syncwarp();
    if (query_stage_ >= 0) shared_.query_ring.release(query_stage_);
    query_stage_ = shared_.query_ring.await_full(query_cursor_);
    softmax_[0] = softmax_[1] = {};
    return tile().tokens > 0;
  }

  __device__ int await_keys() { return shared_.key_ring.await_full(key_cursor_); }

  /// Takes the turn, starts scores = Q K^T with the keys in `stage`, and returns that stage.
  __device__ int issue_scores(int stage) {
    await_turn();
    auto queries =
        ptx::MatrixDescriptor::swizzle128(shared_.queries[query_stage_].panels[0][64 * group()]);
    // If the descriptor were constant, ptxas would keep all its offset copies in registers.
    if (C::kQueryStages == 1) ptx::materialize(queries.bits);
    const auto keys = ptx::MatrixDescriptor::swizzle128(&shared_.keys[stage]);
    ptx::wgmma_fence();
#pragma unroll
    for (int col = 0; col < Dim; col += 16) {
      const auto offset = [&](int rows) { return col / 64 * rows * kPanelRowBytes + col % 64 * 2; };
      ptx::wgmma<T, C::kStepKeys>(scores_, queries.advanced(offset(C::kRows)),
                                  keys.advanced(offset(C::kStepKeys)), col > 0);
    }
    ptx::wgmma_commit();
    return stage;
  }

  /// Starts out += P V, and returns the values' stage.
  __device__ int issue_values() {
    const int stage = shared_.value_ring.await_full(value_cursor_);
    const auto values =
        ptx::MatrixDescriptor::swizzle128(&shared_.values[stage], C::kStepKeys * kPanelRowBytes);
    ptx::pin(out_);
    ptx::wgmma_fence();
#pragma unroll
    for (int key = 0; key < C::kStepKeys; key += 16) {
      ptx::wgmma<T, C::kValueDim, true>(out_, weights_[key / 16],
                                        values.advanced(key * kPanelRowBytes));
    }
    ptx::wgmma_commit();
    return stage;
  }

  /// Waits for the scores' wgmmas, which `Pending` later groups may follow, and takes their
  /// softmax.
  template <int Pending>
  __device__ void weigh(int stage) {
    const Step<Dim> step = shared_.steps[stage];
    float slopes[2] = {};
    if (p_.scoring.alibi_slopes != nullptr) {
#pragma unroll
      for (int half = 0; half < 2; ++half) slopes[half] = alibi_slope(p_.scoring, query(half).head);
    }
    ptx::wgmma_wait<Pending>();
    ptx::pin(scores_);
    shared_.key_ring.release(stage, p_.cluster);
    last_step_ = step.last;

    const auto update = [&](auto& scores, int half) {
      shrink_[half] = softmax_[half].update(scores, half, exponent_factor(p_.scoring));
    };
    if (Dim == 128 && Pending > 0 && p_.only_caps && !step.masked && !step.cut) {
      // With no branch between them, the search for the maximum overlaps the tanh. Smaller heads
      // hide it behind a third warpgroup, and larger heads behind their longer wgmmas.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        cap(p_.scoring, scores_, half);
        update(scores_, half);
      }
      ptx::pin(scores_);
    } else {
      if (!p_.scoring.plain) adjust_scores(step, slopes);
      if (step.masked || step.cut) hide_scores(step);
      if (C::kSkipped > 0 && step.cut && step.starts[0] - step.origin(0, tile()) >= C::kSkipped) {
        auto& rest = columns<C::kStepKeys - C::kSkipped>(scores_, C::kSkipped);
        update(rest, 0);
        update(rest, 1);
#pragma unroll
        for (int i = 0; i != C::kSkipped / 2; ++i) scores_[i] = 0;
      } else {
        update(scores_, 0);
        update(scores_, 1);
      }
    }
    ptx::pin(scores_);
    // This wait is a loop, which keeps ptxas from moving the wait for P V above the softmax.
    if constexpr (Pending > 0) shared_.value_ring.peek(value_cursor_);
  }

  /// Calls `body(half, origin, scores)` with each chunk's columns.
  template <class Body>
  __device__ void for_chunks(const Step<Dim>& step, Body body) {
#pragma unroll
    for (int i = 0; i < 2 * C::kChunks; ++i) {
      body(i % 2, step.origin(i / 2, tile()),
           columns<C::kChunkKeys>(scores_, i / 2 * C::kChunkKeys));
    }
  }

  /// Does what `adjust` does, but tests each option once for all chunks and rows.
  __device__ void adjust_scores(const Step<Dim>& step, const float (&slopes)[2]) {
    const Scoring& scoring = p_.scoring;
    if (scoring.cap_scale > 0) {
      cap(scoring, scores_, 0);
      cap(scoring, scores_, 1);
    }
    if (scoring.alibi_slopes != nullptr) {
      for_chunks(step, [&](int half, int origin, auto& scores) {
        add_alibi(slopes[half], query(half), origin, scores, half);
      });
    }
    if (Dim >= kMinTableDim && scoring.table_count > 0) {
      for_chunks(step, [&](int half, int origin, auto& scores) {
        add_tables(scoring, query(half), origin, scores, half);
      });
    }
  }

  __device__ void hide_scores(const Step<Dim>& step) {
    if (step.masked) {
      for_chunks(step, [&](int half, int origin, auto& scores) {
        mask(scores, half, p_.visibility.bits<Word>(query(half), origin));
      });
    }
#pragma unroll
    for (int i = 0; i < C::kChunks; ++i) {
      if (const int moved = step.starts[i] - step.origin(i, tile()); moved > 0)
        hide_first_columns(columns<C::kChunkKeys>(scores_, i * C::kChunkKeys), moved);
    }
  }

  __device__ void finish_values(int stage) {
    ptx::wgmma_wait<0>();
    ptx::pin(out_);
    shared_.value_ring.release(stage, p_.cluster);
  }

  __device__ void round_weights() {
#pragma unroll
    for (int key = 0; key < C::kStepKeys; key += 16) {
      to_operand<T>(weights_[key / 16], scores_, key);
      ptx::pin(weights_[key / 16]);
    }
  }

  const WgmmaParams& p_;
  Shared<Dim>& shared_;
  const int warp_;
  typename Ring<C::kQueryStages>::Cursor query_cursor_;
  typename Ring<C::kKeyStages>::Cursor key_cursor_;
  typename Ring<C::kValueStages>::Cursor value_cursor_;
  int query_stage_ = -1;
  bool last_step_;
  float scores_[C::kStepKeys / 2];
  uint32_t weights_[C::kStepKeys / 16][4];
  float out_[C::kValueDim / 2] = {};
  OnlineSoftmax softmax_[2];
  float shrink_[2];  ///< What `out_` must shrink by before the latest weights are added to it.
};

}  // namespace qmill::attn::hopper
