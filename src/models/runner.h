#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "models/offload.h"
#include "models/op.h"
#include "models/op_list.h"
#include "ops/glue.h"
#include "ops/norm.h"
#include "ops/round.h"
#include "ops/sample.h"
#include "qmill/experts.h"
#include "qmill/matmul.h"
#include "qmill/norm.h"
#include "qmill/recurrence.h"
#include "qmill/self_attention.h"

namespace qmill::models {

/// Calls ops with workspaces from an arena, which also holds the activations. If the arena only
/// measures, so does this: nothing runs.
class Runner {
 public:
  /// `offload` takes the ops whose weights lie on the host.
  Runner(Context& ctx, Arena scratch, Offload* offload = nullptr)
      : ctx_(ctx), scratch_(scratch), offload_(offload) {}

  Arena& scratch() { return scratch_; }

  /// The type of the attention op's input and output. Tensor cores take a quantized cache as bf16.
  DType attention_type(KvType cache) const {
    if (!on_gpu()) return DType::kF32;
    return cache == KvType::kF16 ? DType::kF16 : DType::kBF16;
  }
  /// The type of a gated product, which can exceed the range of f16.
  DType gated_type() const { return on_gpu() ? DType::kBF16 : DType::kF32; }
  /// The type of the delta rule's tokens. Its tensor cores need 16 bits, and the product after it
  /// takes f16 as it is.
  static DType delta_type(Device device) { return device.is_cuda() ? DType::kF16 : DType::kF32; }

  /// Records the ops that `body` calls, and then launches them. Their weights must outlive that.
  void as_sequence(const std::function<void()>& body);

  void matmul(const MatmulArgs& args);
  void self_attention(const SelfAttentionArgs& args) {
    run(qmill::self_attention, self_attention_workspace_bytes, args, kOtherMemory);
  }
  void expert_feed_forward(const RouteArgs& choice, const ExpertFeedForwardArgs& args);
  void expert_matmul(const ExpertMatmulArgs& args);
  void causal_conv(const CausalConvArgs& args) { run(qmill::causal_conv, args); }
  void rg_lru(const RgLruArgs& args) {
    run(qmill::rg_lru, rg_lru_workspace_bytes, args, kOtherMemory);
  }
  void gated_delta_rule(const CausalConvArgs& conv, const GatedDeltaRuleArgs& args);
  void sample(const SampleArgs& args) { run(qmill::sample, sample_workspace_bytes, args); }
  void select_rows(const SelectRowsArgs& args) { run(qmill::select_rows, args); }
  void apply_gate(const GateArgs& args) { run(qmill::apply_gate, args); }
  void sigmoid_gate(const SigmoidGateArgs& args) { run(qmill::sigmoid_gate, args); }
  void scale_queries(const ScaleQueriesArgs& args) { run(qmill::scale_queries, args); }
  void rms_norm(const RmsNormArgs& args) { run(qmill::rms_norm, args); }
  void add_normed_sum(const AddNormedSumArgs& args) { run(qmill::add_normed_sum, args); }
  void rescale(const RescaleArgs& args) { run(qmill::rescale, args); }
  void record_tokens(const RecordTokensArgs& args) { run(qmill::record_tokens, args); }
  void begin_round(const BeginRoundArgs& args) { run(qmill::begin_round, args); }
  void match_ngrams(const MatchNgramsArgs& args) { run(qmill::match_ngrams, args); }
  void pack_drafts(const PackDraftsArgs& args) { run(qmill::pack_drafts, args); }
  void judge_drafts(const JudgeDraftsArgs& args) { run(qmill::judge_drafts, args); }
  void gather_rows(const Weight& weight, const TensorView& ids, const TensorView& out);

  /// A copy of `words` in the arena. It is no op, and a graph cannot capture it.
  TensorView upload(std::span<const int32_t> words) {
    const TensorView view = scratch_.tensor(DType::kI32, {std::ssize(words)});
    if (!scratch_.measuring()) copy_bytes(ctx_, view.data, words.data(), words.size_bytes());
    return view;
  }

 private:
  /// What an op reads: see `OpList::add`.
  enum Reads { kActivations, kOtherMemory };

  bool on_gpu() const { return ctx_.device().is_cuda(); }

  bool is_on_host(const Weight& weight) const {
    return offload_ != nullptr && offload_->holds(weight);
  }

  /// Calls `launch(arena)` now, or when the sequence that is being recorded is complete.
  /// Either way, the arena is as it is now.
  template <class Launch>
  void enqueue(Reads reads, Launch launch) {
    if (list_ == nullptr) return launch(scratch_);
    list_->add(reads == kOtherMemory, [launch, arena = scratch_]() mutable { launch(arena); });
  }

  template <class Args>
  void run(void (*op)(Context&, const Args&), const Args& args) {
    if (!scratch_.measuring()) enqueue(kActivations, [=, this](Arena&) { op(ctx_, args); });
  }

  template <class Args>
  void run(void (*op)(Context&, const Args&, Workspace),
           size_t (*workspace_bytes)(const Context&, const Args&), const Args& args,
           Reads reads = kActivations) {
    enqueue(reads, [=, this](Arena& arena) { Op<Args>{op, workspace_bytes}(ctx_, arena, args); });
  }

  Context& ctx_;
  Arena scratch_;
  Offload* offload_;
  OpList* list_ = nullptr;     ///< While a sequence is recorded.
  size_t most_used_ = 0;       ///< While one is measured: of the arena at any product,
  size_t most_workspace_ = 0;  ///< and what any product needs besides.
};

}  // namespace qmill::models
