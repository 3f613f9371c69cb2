#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "models/blocks/block.h"
#include "runtime/stages.h"

namespace qmill::models {

/// Takes a pass over a decoder's blocks through the stages after the first, and back.
///
/// The tables that describe the pass's sequences lie on the first stage, and so does the tensor
/// that the blocks work on. Each later stage gets copies of them through pinned host memory, and
/// leaves that tensor there for the next.
class LaterStages {
 public:
  /// Enqueues a block's work. All that it is given lies on the block's stage.
  using Visit = std::function<void(Runner&, size_t block, const BlockState&, const TensorView&)>;

  /// `runners` has one for each stage after the first. `exchange` is the pinned memory.
  LaterStages(Stages& stages, std::vector<Runner> runners, Arena exchange)
      : stages_(stages), runners_(std::move(runners)), exchange_(exchange) {}

  size_t size() const { return runners_.size(); }
  /// The memory for the activations of a stage from 1 on.
  Arena& scratch(size_t stage) { return runners_[stage - 1].scratch(); }
  const Arena& exchange() const { return exchange_; }

  /// Visits each block whose entry of `block_stages` is not 0, in order. `carried` has one or two
  /// axes, and ends up as the last block leaves it.
  void visit(std::span<const size_t> block_stages, std::span<const BlockState> states,
             const TensorView& carried, const Visit& visit);

 private:
  Stages& stages_;
  std::vector<Runner> runners_;
  Arena exchange_;
};

}  // namespace qmill::models
