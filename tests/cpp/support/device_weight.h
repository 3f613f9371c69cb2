#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "qmill/weight.h"
#include "support/device_tensor.h"

namespace qmill::test {

/// Every format that the library lists.
inline std::vector<Format> all_formats() {
  std::vector<Format> all;
  for (const FormatInfo& info : formats()) all.push_back(info.format);
  return all;
}

/// A weight that owns its buffer, between guards.
class DeviceWeight {
 public:
  /// Not yet packed.
  DeviceWeight(Context& ctx, Format format, int64_t rows, int64_t cols)
      : weight_{format, rows, cols, ctx.device()}, buffer_(ctx, packed_bytes(weight_)) {
    weight_.data = buffer_.data();
    synchronize(ctx);
  }

  DeviceWeight(Context& ctx, Format format, int64_t rows, int64_t cols,
               std::span<const std::byte> blocks)
      : DeviceWeight(ctx, format, rows, cols) {
    pack_weight(ctx, blocks, weight_);
  }

  const Weight& weight() const { return weight_; }
  GuardedBuffer& buffer() { return buffer_; }

 private:
  Weight weight_;
  GuardedBuffer buffer_;
};

}  // namespace qmill::test
