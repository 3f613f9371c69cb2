#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "models/load/host_weights.h"
#include "models/op.h"
#include "qmill/matmul.h"
#include "runtime/stages.h"

namespace qmill::models {

/// Enqueues the ops whose weights lie on the host and whose other tensors lie on one stage.
///
/// With few tokens the CPU computes, between a copy of the inputs and one of the output. The
/// device's stream orders all three, so a graph can hold them. With many tokens the weights cross
/// the bus instead, on a stream of their own, while the device is busy with the op before.
class Offload {
 public:
  struct Sizes {
    size_t exchange_bytes = 0;  ///< On the host: an op's inputs, output and workspace.
    size_t slot_bytes = 0;      ///< On the device: an op's weights.

    size_t device_bytes() const { return kSlots * slot_bytes; }
  };

  /// Without `sizes` it only measures them.
  Offload(Stages& stages, size_t stage, HostWeights& weights,
          const std::optional<Sizes>& sizes = {});
  Offload(const Offload&) = delete;
  Offload& operator=(const Offload&) = delete;

  Sizes measured() const { return {exchange_.peak(), slot_bytes_}; }
  bool holds(const Weight& weight) const { return weights_.holds(weight); }

  /// `scratch` gives the workspace of an op that runs on the device.
  void matmul(const MatmulArgs& args, Arena& scratch);
  void expert_feed_forward(const ExpertFeedForwardArgs& args, Arena& scratch);
  void gather_rows(const Weight& table, const TensorView& ids, const TensorView& out);

 private:
  static constexpr size_t kSlots = 2;

  struct Slot {
    Buffer memory;
    Event filled, used;
  };

  /// Each weight takes part in `uses` products on average.
  template <class Args>
  void multiply(const Op<Args>& op, const Args& args, double uses, Arena& scratch);
  bool streaming_pays(const std::vector<ExpertWeights>& stacks, double uses) const;
  template <class Args>
  void stream(const Op<Args>& op, const Args& args, Arena& scratch);
  /// Enqueues copies of `stacks` in the next slot, and describes those in their place.
  Slot& copy_to_slot(std::vector<ExpertWeights>& stacks);
  template <class Args>
  void compute(const Op<Args>& op, Args args);

  /// The host's copy of a constant, or else a copy in the exchange memory.
  TensorView fetch(const TensorView& view);

  Stages& stages_;
  size_t stage_;
  Context& ctx_;
  HostWeights& weights_;
  bool measuring_;
  Buffer exchange_memory_;
  Arena exchange_;

  // Measuring has none of these three.
  std::unique_ptr<Stream> copy_stream_;
  std::unique_ptr<Context> copier_;
  std::vector<Slot> slots_;
  size_t next_slot_ = 0;
  size_t slot_bytes_ = 0;
};

}  // namespace qmill::models
