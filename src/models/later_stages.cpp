#include "models/later_stages.h"

#include <map>
#include <tuple>

namespace qmill::models {
namespace {

/// The tensors that cross to a stage. They lie in the same order wherever they are copied to, so
/// one copy moves them all.
class Parcel {
 public:
  explicit Parcel(const TensorView& carried) : sources_{carried} {}

  /// Adds the tables that no other block has brought.
  void add(BlockState state) {
    for_each_table(state, [&](const Key& key, const TensorView& table) {
      if (places_.try_emplace(key, sources_.size()).second) sources_.push_back(table);
    });
  }

  /// The first is the carried tensor.
  const std::vector<TensorView>& sources() const { return sources_; }

  std::vector<TensorView> place_in(Arena& arena) const {
    std::vector<TensorView> copies;
    for (const TensorView& source : sources_) copies.push_back(arena.like(source));
    return copies;
  }

  /// `state`, with `copies` in place of its tables.
  BlockState redirected(BlockState state, const std::vector<TensorView>& copies) const {
    for_each_table(state,
                   [&](const Key& key, TensorView& table) { table = copies[places_.at(key)]; });
    return state;
  }

 private:
  /// A table's member, its page group and its address. While measuring, there are no addresses.
  using Key = std::tuple<int, size_t, const void*>;

  template <class Body>
  static void for_each_table(BlockState& state, const Body& body) {
    int member = 0;
    for (TensorView* table : state.tables()) {
      const size_t group = table == &state.paged_batch.page_table ? state.page_group : 0;
      if (table->present()) body(Key{member, group, table->data}, *table);
      ++member;
    }
  }

  std::vector<TensorView> sources_;
  std::map<Key, size_t> places_;
};

}  // namespace

void LaterStages::visit(std::span<const size_t> block_stages, std::span<const BlockState> states,
                        const TensorView& carried, const Visit& visit) {
  if (runners_.empty()) return;
  const bool runs = !exchange_.measuring();
  Parcel parcel(carried);
  for (size_t block = 0; block < block_stages.size(); ++block) {
    if (block_stages[block] > 0) parcel.add(states[block]);
  }
  // The first stage waits for the last, so the next pass cannot overwrite this memory too soon.
  const Arena::Scope exchange_scope(exchange_);
  const std::vector<TensorView> on_host = parcel.place_in(exchange_);
  for (size_t i = 0; runs && i < on_host.size(); ++i)
    copy_rows(stages_[0], on_host[i], parcel.sources()[i]);

  for (size_t stage = 1; stage <= size(); ++stage) {
    Runner& run = runners_[stage - 1];
    const Arena::Scope scope(run.scratch());
    const std::vector<TensorView> own = parcel.place_in(run.scratch());
    if (runs) {
      stages_.hand_over(stage - 1, stage);
      copy_bytes(stages_[stage], own[0].data, on_host[0].data, exchange_.used());
    }
    run.as_sequence([&] {
      for (size_t block = 0; block < block_stages.size(); ++block) {
        if (block_stages[block] == stage)
          visit(run, block, parcel.redirected(states[block], own), own[0]);
      }
    });
    if (runs) copy_rows(stages_[stage], on_host[0], own[0]);
  }
  if (!runs) return;
  stages_.hand_over(size(), 0);
  copy_rows(stages_[0], carried, on_host[0]);
}

}  // namespace qmill::models
