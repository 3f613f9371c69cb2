// Copies of heads between tensors and caches, which may apply RoPE to the keys on the way.
#pragma once

#include <cstring>

#include "plan/attention/preparation.h"

namespace qmill::attn {

/// One end of a `Transfer`.
struct HeadPlaces {
  struct Place {
    int outer;
    int token;
  };

  HeadRows rows[2];  ///< The keys and the values.
  bool paged;
  const int* slots;  ///< Null if token t lies in slot t.
  int64_t token_stride;
  int64_t head_stride;

  constexpr Place place(int token, int head) const {
    if (!paged) return {token, 0};
    const int slot = slots != nullptr ? slots[token * token_stride + head * head_stride] : token;
    return slot < 0 ? Place{-1, 0} : Place{slot / kPageTokens, slot % kPageTokens};
  }
};

struct Transfer {
  HeadPlaces from;
  HeadPlaces to;
  int members;  ///< 2, or 1 without values.
  int tokens;
  int heads;
  Preparation preparation;  ///< Its RoPE rotates the keys.

  constexpr bool rotates(int member) const {
    return member == kKeyMember && preparation.rotated_pairs > 0;
  }

  /// Whether the keys were rotated before, so that their Hadamard transform must be undone first.
  constexpr bool turns_again() const { return from.paged; }

  /// Whether quantized heads stay as they are.
  constexpr bool keeps_codes(int member) const {
    return from.rows[member].quantized() && to.rows[member].quantized() && !rotates(member);
  }
};

/// Copies one block of a quantized head, and with the first also the head's scale. A null `from`
/// gives zeros.
QMILL_HOST_DEVICE inline void copy_codes(kv::Group layout, int block, const std::byte* from,
                                         int from_slot, std::byte* to, int to_slot) {
  const auto copy = [&]<class Word>(Word word, unsigned source, unsigned target) {
    if (from != nullptr)
      std::memcpy(&word, __builtin_assume_aligned(from + source, sizeof(Word)), sizeof(Word));
    std::memcpy(__builtin_assume_aligned(to + target, sizeof(Word)), &word, sizeof(Word));
  };
  const unsigned source = layout.codes(from_slot, block);
  const unsigned target = layout.codes(to_slot, block);
  copy(uint64_t{}, source, target);
  if (layout.type == KvType::kNvfp4) {
    copy(uint8_t{}, layout.block_scale(from_slot, block), layout.block_scale(to_slot, block));
  } else {
    copy(uint64_t{}, source + 8, target + 8);
  }
  if (block == 0) copy(float{}, kv::Group::scale(from_slot), kv::Group::scale(to_slot));
}

}  // namespace qmill::attn
