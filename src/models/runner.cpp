#include "models/runner.h"

#include <algorithm>

#include "qmill/matmul_chain.h"

namespace qmill::models {

void Runner::as_sequence(const std::function<void()>& body) {
  most_used_ = most_workspace_ = 0;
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
  list.launch([this](std::span<const MatmulArgs> products, Workspace workspace) {
    matmul_chain(ctx_, products, workspace);
  });
}

void Runner::matmul(const MatmulArgs& args) {
  if (is_on_host(args.weights[0])) {
    return enqueue(kOtherMemory, [=, this](Arena& arena) { offload_->matmul(args, arena); });
  }
  if (list_ != nullptr) return list_->add_product(args, scratch_.rest());
  if (!scratch_.measuring()) return qmill::matmul(ctx_, args, scratch_.rest());
  // A chain's workspace lies behind the activations of all its products.
  most_used_ = std::max(most_used_, scratch_.used());
  most_workspace_ = std::max(most_workspace_, matmul_workspace_bytes(ctx_, args));
  scratch_.reserve(most_used_ - scratch_.used() + most_workspace_);
}

void Runner::expert_feed_forward(const RouteArgs& choice, const ExpertFeedForwardArgs& args) {
  const bool on_host = is_on_host(args.gate_up.first);
  if (on_host) run(qmill::route, choice);
  enqueue(kOtherMemory, [=, this](Arena& arena) {
    if (on_host) return offload_->expert_feed_forward(args, arena);
    if (!arena.measuring()) return qmill::expert_feed_forward(ctx_, choice, args, arena.rest());
    arena.reserve(expert_feed_forward_workspace_bytes(ctx_, args));
  });
}

void Runner::expert_matmul(const ExpertMatmulArgs& args) {
  run(qmill::expert_matmul, expert_matmul_workspace_bytes, args, kOtherMemory);
}

void Runner::gated_delta_rule(const CausalConvArgs& conv, const GatedDeltaRuleArgs& args) {
  enqueue(kOtherMemory, [=, this](Arena& arena) {
    if (!arena.measuring()) return qmill::gated_delta_rule(ctx_, conv, args, arena.rest());
    arena.reserve(gated_delta_rule_workspace_bytes(ctx_, args));
  });
}

void Runner::gather_rows(const Weight& weight, const TensorView& ids, const TensorView& out) {
  enqueue(kActivations, [=, this](Arena& arena) {
    if (is_on_host(weight)) return offload_->gather_rows(weight, ids, out);
    if (!arena.measuring()) qmill::gather_rows(ctx_, weight, ids, out);
  });
}

}  // namespace qmill::models
