// Moves one element of any type between memory and fp32.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "base/float16.h"
#include "formats/kv_codes.h"
#include "plan/attention/conversion.h"

namespace qmill::cpu {

inline constexpr uint32_t kFp8Nan = 0x7F;

inline float load(const std::byte* row, attn::Element type, int64_t index) {
  using enum attn::Element;
  if (type == kF32) return reinterpret_cast<const float*>(row)[index];
  if (type == kF16) return reinterpret_cast<const Half*>(row)[index].to_float();
  if (type == kBF16) return reinterpret_cast<const BFloat16*>(row)[index].to_float();
  const auto code = std::to_integer<uint32_t>(row[index]);
  if (type == kInt8) return kv::decode(KvType::kInt8, code);
  return (code & kFp8Nan) == kFp8Nan ? NAN : kv::E4M3::decode(code);
}

inline void store(std::byte* row, attn::Element type, int64_t index, float value) {
  using enum attn::Element;
  if (type == kF32) {
    reinterpret_cast<float*>(row)[index] = value;
  } else if (type == kF16) {
    reinterpret_cast<Half*>(row)[index] = Half::from_float(value);
  } else if (type == kBF16) {
    reinterpret_cast<BFloat16*>(row)[index] = BFloat16::from_float(value);
  } else if (type == kInt8) {
    row[index] =
        static_cast<std::byte>(std::isnan(value) ? 0 : kv::encode(KvType::kInt8, value, 1));
  } else {
    row[index] = static_cast<std::byte>(std::isnan(value) ? kFp8Nan : kv::E4M3::encode(value));
  }
}

}  // namespace qmill::cpu
