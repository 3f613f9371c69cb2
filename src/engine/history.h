#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "runtime/runtime.h"

namespace qmill::engine {

/// Brings sampled tokens to the host. The last kernel of step n writes them to row n % depth of a
/// table in pinned memory, so no copy stands between one step and the next.
class History {
 public:
  History(Device device, int sequences);

  /// i32 [depth, sequences], for the `advance` op.
  const TensorView& table() const { return table_; }

  /// Frees the row that the next step will write, waiting for the device if it is that far behind.
  void make_room();
  /// Follows each enqueued step that ends in `advance`. `sequences` are those of its rows.
  void add(Context& ctx, std::vector<int> sequences);
  /// As `add`, for a step whose samples nobody wants.
  void add_unwanted() { ++steps_; }
  /// How many steps have been added, in either way.
  uint32_t steps() const { return steps_; }

  struct Step {
    std::vector<int> sequences;
    std::vector<int32_t> tokens;
    uint32_t number;
  };

  /// The steps added and not taken.
  int pending() const { return static_cast<int>(steps_pending_.size()); }
  /// Waits for the oldest of them.
  Step take();

  /// Whether the last thing that happened to a sequence is a step that samples.
  bool has_sample(int sequence) const { return latest_[sequence].valid; }
  /// Waits for that sample.
  int32_t sample_of(int sequence);
  void forget_sample(int sequence) { latest_[sequence].valid = false; }

 private:
  static constexpr uint32_t kDepth = 8;
  static_assert((kDepth & (kDepth - 1)) == 0, "Step numbers wrap around.");

  struct Latest {
    bool valid = false;
    bool received = false;
    uint32_t step = 0;
    int32_t token = 0;
  };

  bool in_flight() const { return received_ < steps_pending_.size(); }
  /// Waits for the oldest step in flight, and reads its row.
  void receive();

  Buffer memory_;
  TensorView table_;
  std::vector<Event> written_;  ///< For each row.
  uint32_t steps_ = 0;          ///< Equals the device's count once its work has ended.
  std::deque<Step> steps_pending_;
  size_t received_ = 0;  ///< How many of those, from the front, have their tokens.
  std::vector<Latest> latest_;
};

}  // namespace qmill::engine
