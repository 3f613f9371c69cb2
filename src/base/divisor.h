#pragma once

#include <bit>
#include <cstdint>

namespace qmill {

/// A positive number that divides one that is not negative with a multiplication and a shift, where
/// a GPU would take some twenty dependent instructions.
class Divisor {
 public:
  constexpr explicit Divisor(int value = 1)
      : value_(value),
        shift_(static_cast<int>(std::bit_width(static_cast<uint32_t>(value - 1)))),
        inverse_(static_cast<uint32_t>(((uint64_t{1} << (31 + shift_)) + value - 1) / value)) {}

  constexpr int value() const { return value_; }

  friend constexpr int operator/(int dividend, Divisor divisor) {
    const uint64_t product = uint64_t{2 * static_cast<uint32_t>(dividend)} * divisor.inverse_;
    return static_cast<int>(static_cast<uint32_t>(product >> 32) >> divisor.shift_);
  }
  friend constexpr int operator%(int dividend, Divisor divisor) {
    return dividend - dividend / divisor * divisor.value_;
  }

 private:
  int value_;
  int shift_;
  uint32_t inverse_;
};

}  // namespace qmill
