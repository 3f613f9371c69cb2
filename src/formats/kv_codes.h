// The quantized forms of cached keys and values. A channel is read as `code * scale`, and in NVFP4
// as `code * block_scale * scale`. All codes are rounded to nearest, ties to even, and saturate.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "qmill/kv_cache.h"

namespace qmill::kv {

inline constexpr int kBlockChannels = 16;
inline constexpr float kLargestE2M1 = 6;
inline constexpr float kLargestE4M3 = 448;

/// One head of 16 neighbouring slots, in the order in which a GPU's lanes, one for each slot, read
/// it without gaps:
///
///     f32 scales [16], then for each block:  codes [16][16],  in NVFP4 block scales [16]
///
/// Two NVFP4 codes share a byte, with the even channel in the low half.
struct Group {
  static constexpr int kTokens = 16;

  KvType type;

  /// Of one block in one slot.
  constexpr unsigned code_bytes() const {
    return type == KvType::kNvfp4 ? kBlockChannels / 2 : kBlockChannels;
  }
  constexpr unsigned block_bytes() const {
    return kTokens * (code_bytes() + (type == KvType::kNvfp4 ? 1 : 0));
  }

  // Offsets in bytes.
  static constexpr unsigned scale(unsigned slot) { return slot * unsigned{sizeof(float)}; }
  constexpr unsigned codes(unsigned slot, unsigned block) const {
    return scale(kTokens) + block * block_bytes() + slot * code_bytes();
  }
  constexpr unsigned block_scale(unsigned slot, unsigned block) const {
    return codes(kTokens, block) + slot;
  }
};

/// The bits of |x|. They are ordered as the values are, with NaN above all.
constexpr uint32_t magnitude_bits(float x) { return std::bit_cast<uint32_t>(x) & 0x7FFFFFFF; }

/// A float format without infinities, of 1 + `ExponentBits` + `MantissaBits` bits.
template <int ExponentBits, int MantissaBits, uint32_t LargestCode>
struct SmallFloat {
  static constexpr int kBias = (1 << (ExponentBits - 1)) - 1;
  static constexpr int kDropped = 23 - MantissaBits;
  static constexpr uint32_t kSign = 1 << (ExponentBits + MantissaBits);
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  /// The float whose last place is worth as much as the smallest code.
  static constexpr uint32_t kSubnormalAnchor = kRebias + ((kDropped + 1) << 23);

  static constexpr uint32_t encode(float x) {
    const uint32_t bits = magnitude_bits(x);
    uint32_t code = 0;
    if (bits < kRebias + (1 << 23)) {
      const float sum = std::bit_cast<float>(bits) + std::bit_cast<float>(kSubnormalAnchor);
      code = std::bit_cast<uint32_t>(sum) - kSubnormalAnchor;
    } else {
      code = (bits - kRebias + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
    }
    return std::min(code, uint32_t{LargestCode}) | (std::bit_cast<int32_t>(x) < 0 ? kSign : 0);
  }

  static constexpr float decode(uint32_t code) {
    const uint32_t magnitude = code & (kSign - 1);
    const float value = magnitude < (1 << MantissaBits)
                            ? std::bit_cast<float>(kSubnormalAnchor + magnitude) -
                                  std::bit_cast<float>(kSubnormalAnchor)
                            : std::bit_cast<float>((magnitude << kDropped) + kRebias);
    return (code & kSign) != 0 ? -value : value;
  }
};

using E4M3 = SmallFloat<4, 3, 0x7E>;
using E2M1 = SmallFloat<2, 1, 0x7>;

/// The scale of a head whose largest magnitude is `largest`. One that holds a NaN or an infinity
/// gets no finite scale, so it is never read back as numbers.
constexpr float head_scale(KvType type, float largest, float fixed_scale) {
  if (fixed_scale > 0) return fixed_scale + 0 * largest;
  if (type == KvType::kInt8) return largest / 127;
  return largest / (type == KvType::kFp8 ? kLargestE4M3 : kLargestE4M3 * kLargestE2M1);
}

/// The E4M3 scale of an NVFP4 block whose largest magnitude is `largest`.
constexpr uint32_t encode_block_scale(float largest, float scale) {
  return scale > 0 ? E4M3::encode(largest / (kLargestE2M1 * scale)) : 0;
}

/// The code of `x`, where a code of value 1 stands for `unit`.
constexpr uint32_t encode(KvType type, float x, float unit) {
  const float units = unit > 0 ? x / unit : 0;
  if (type == KvType::kFp8) return E4M3::encode(units);
  if (type == KvType::kNvfp4) return E2M1::encode(units);
  return std::bit_cast<uint32_t>(std::clamp(units, -128.0F, 127.0F) + 0x1.8p23F) & 0xFF;
}

constexpr float decode(KvType type, uint32_t code) {
  if (type == KvType::kFp8) return E4M3::decode(code);
  if (type == KvType::kNvfp4) return E2M1::decode(code);
  return static_cast<int8_t>(code);
}

}  // namespace qmill::kv
