#include "models/runner.h"

namespace qmill::models {

void Runner::as_sequence(const std::function<void()>& body) {
  if (scratch_.measuring() || !on_gpu()) return body();
  OpList list;
  list_ = &list;
  try {
    body();
  } catch (...) {
    list_ = nullptr;
    throw;
  }
  list_ = nullptr;
  list.launch();
}

void Runner::matmul(const MatmulArgs& args) {
  if (is_on_host(args.weights[0])) {
    return enqueue(kOtherMemory,
                   [=, this](Arena& arena, const Weight*) { offload_->matmul(args, arena); });
  }
  // A hint names one weight. Of several, it would start only some of a kernel's blocks early.
  enqueue(args.weights.size() == 1 ? OpList::Reads{args.weights.data()} : kOtherMemory,
          [=, this](Arena& arena, const Weight* prefetch) {
            MatmulArgs hinted = args;
            hinted.prefetch = prefetch;
            Op<MatmulArgs>{qmill::matmul, matmul_workspace_bytes}(ctx_, arena, hinted);
          });
}

void Runner::expert_feed_forward(const RouteArgs& choice, const ExpertFeedForwardArgs& args) {
  const bool on_host = is_on_host(args.gate_up.first);
  if (on_host) run(qmill::route, choice);
  enqueue(kOtherMemory, [=, this](Arena& arena, const Weight*) {
    if (on_host) return offload_->expert_feed_forward(args, arena);
    if (!arena.measuring()) return qmill::expert_feed_forward(ctx_, choice, args, arena.rest());
    arena.reserve(expert_feed_forward_workspace_bytes(ctx_, args));
  });
}

void Runner::expert_matmul(const ExpertMatmulArgs& args) {
  run(qmill::expert_matmul, expert_matmul_workspace_bytes, args, kOtherMemory);
}

void Runner::gated_delta_rule(const CausalConvArgs& conv, const GatedDeltaRuleArgs& args) {
  enqueue(kOtherMemory, [=, this](Arena& arena, const Weight*) {
    if (!arena.measuring()) return qmill::gated_delta_rule(ctx_, conv, args, arena.rest());
    arena.reserve(gated_delta_rule_workspace_bytes(ctx_, args));
  });
}

void Runner::gather_rows(const Weight& weight, const TensorView& ids, const TensorView& out) {
  enqueue({}, [=, this](Arena& arena, const Weight*) {
    if (is_on_host(weight)) return offload_->gather_rows(weight, ids, out);
    if (!arena.measuring()) qmill::gather_rows(ctx_, weight, ids, out);
  });
}

}  // namespace qmill::models
