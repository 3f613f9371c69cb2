// The loop of a property test. The names of such tests start with "Random", so that a filter can
// pick them for a long run.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <cstdlib>
#include <string>

#include "support/device_tensor.h"
#include "support/random.h"

namespace qmill::test {

/// Calls `check(random, seed)` for the seeds from `first_seed` on, until one fails the test. There
/// are `quick` of them, or as many as QMILL_TEST_CASES says.
template <class Check>
void for_random_cases(uint64_t quick, const Check& check, uint64_t first_seed = 0) {
  const char* setting = std::getenv("QMILL_TEST_CASES");
  const uint64_t count = setting != nullptr ? std::stoull(setting) : quick;
  for (uint64_t seed = first_seed; seed < first_seed + count; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    check(random, seed);
    if (testing::Test::HasFailure()) return;
  }
}

inline DType random_float_type(Random& random) {
  return random.pick({DType::kF32, DType::kF16, DType::kBF16});
}

/// Aligned and dense as often as not, because kernels have a fast path for that.
inline Placement random_placement(Random& random) {
  return random.coin() ? Placement{} : Placement{random.pick({0, 1, 8}), random.pick({0, 3, 8})};
}

}  // namespace qmill::test
