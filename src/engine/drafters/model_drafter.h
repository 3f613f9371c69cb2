#pragma once

#include <cstdint>
#include <unordered_map>

#include "engine/drafters/drafter.h"
#include "models/decoder.h"

namespace qmill::engine {

/// Drafts with a smaller model of the same vocabulary.
///
/// Its cache lies under the same page numbers as the target's, but it fills a page only when a
/// round needs it. So it costs nothing while the engine does not speculate.
class ModelDrafter final : public Drafter {
 public:
  /// `decoder` has no recurrent state. It catches up on `chunk` tokens at a time.
  ModelDrafter(models::Decoder decoder, int chunk) : decoder_(std::move(decoder)), chunk_(chunk) {}

  std::vector<models::StateSpec> states(KvType kv_type) const override;
  void catch_up(models::Runner& run, const Drafting& drafting, int index, const Row& row) override;
  void propose(models::Runner& run, const Drafting& drafting, int place) const override;
  void measure_catching_up(models::Runner& run, const Drafting& drafting) const override;

 private:
  /// A sequence's first pages, which `contents_` has been told of.
  struct Progress {
    int pages = 0;
    uint64_t hash = 0;
  };

  /// Caches `count` tokens of a row, from `first` on.
  void prefill(models::Runner& run, const Drafting& drafting, int index, int slot, int first,
               int count) const;
  /// Returns the last residual, in scratch memory.
  TensorView forward(models::Runner& run, std::span<const models::BlockState> states,
                     const TensorView& ids) const;

  models::Decoder decoder_;
  int chunk_;
  std::unordered_map<int, Progress> progress_;  ///< By slot.
  /// For each page that it has filled, a hash of the text up to the page's end. A collision would
  /// only spoil drafts.
  std::unordered_map<int32_t, uint64_t> contents_;
};

}  // namespace qmill::engine
