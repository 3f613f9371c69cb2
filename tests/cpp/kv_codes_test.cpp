#include "formats/kv_codes.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/kv_pages.h"

namespace qmill::test {
namespace {

/// Tries each code's own value, each midpoint and the floats on either side of that.
void expect_nearest_even(KvType type, uint32_t last_code, uint32_t sign, double (*value_of)(int)) {
  const auto expect_code = [&](float x, uint32_t code) {
    EXPECT_EQ(kv::encode(type, x, 1), code) << x;
    EXPECT_EQ(kv::encode(type, -x, 1), code | sign) << -x;
  };
  for (uint32_t code = 0; code <= last_code; ++code) {
    const auto value = static_cast<float>(value_of(static_cast<int>(code)));
    EXPECT_EQ(kv::decode(type, code), value);
    EXPECT_EQ(kv::decode(type, code | sign), -value);
    expect_code(value, code);
    if (code == last_code) break;
    const auto middle = static_cast<float>(value + value_of(static_cast<int>(code) + 1)) / 2;
    expect_code(std::nextafter(middle, 0.0F), code);
    expect_code(middle, code + code % 2);
    expect_code(std::nextafter(middle, INFINITY), code + 1);
  }
  expect_code(1e30F, last_code);
}

TEST(KvCodes, E4m3RoundsToNearestEvenAndSaturates) {
  expect_nearest_even(KvType::kFp8, 126, 128, e4m3_value);
}

TEST(KvCodes, E2m1RoundsToNearestEvenAndSaturates) {
  expect_nearest_even(KvType::kNvfp4, 7, 8, e2m1_value);
}

TEST(KvCodes, Int8RoundsToNearestEvenAndSaturates) {
  for (const auto& [x, expected] :
       {std::pair{0.5F, 0}, {1.5F, 2}, {-2.5F, -2}, {-0.6F, -1}, {500.0F, 127}, {-500.0F, -128}}) {
    EXPECT_EQ(kv::decode(KvType::kInt8, kv::encode(KvType::kInt8, x, 1)), expected) << x;
  }
}

TEST(KvCodes, AHeadThatIsNotFiniteGetsNoFiniteScale) {
  for (const float fixed_scale : {0.0F, 0.5F}) {
    for (const float largest : {NAN, INFINITY}) {
      EXPECT_FALSE(std::isfinite(kv::head_scale(KvType::kInt8, largest, fixed_scale)));
    }
  }
}

}  // namespace
}  // namespace qmill::test
