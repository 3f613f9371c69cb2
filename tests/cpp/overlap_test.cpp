#include "ops/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <set>

#include "support/random.h"

namespace qmill::test {
namespace {

std::set<intptr_t> bytes_of(const TensorView& view) {
  std::set<intptr_t> bytes;
  const auto size = static_cast<int64_t>(size_of(view.dtype));
  for (int64_t element = 0; element < view.elements(); ++element) {
    auto address = reinterpret_cast<intptr_t>(view.data);
    int64_t rest = element;
    for (int axis = 0; axis < view.rank; rest /= view.shape[axis++]) {
      address += rest % view.shape[axis] * view.strides[axis] * size;
    }
    for (int64_t byte = 0; byte < size; ++byte) bytes.insert(address + byte);
  }
  return bytes;
}

TEST(Overlap, AgreesWithAListOfEveryByte) {
  Random random(1);
  std::array<std::byte, 200> memory{};
  const auto draw = [&] {
    TensorView view;
    view.data = &memory[random.integer(0, memory.size() - 1)];
    view.dtype = random.pick({DType::kU8, DType::kF16, DType::kF32});
    view.rank = random.count(1, TensorView::kMaxRank);
    for (int axis = 0; axis < view.rank; ++axis) {
      view.shape[axis] = random.integer(1, 4);
      view.strides[axis] = random.coin() ? random.integer(-40, 40) : random.pick({0, 1, 4, 16});
    }
    return view;
  };
  constexpr int kCases = 5000;
  int overlaps = 0;
  for (int i = 0; i < kCases; ++i) {
    const TensorView a = draw(), b = draw();
    const std::set<intptr_t> of_a = bytes_of(a);
    const bool expected =
        std::ranges::any_of(bytes_of(b), [&](intptr_t byte) { return of_a.contains(byte); });
    ASSERT_EQ(overlap(a, b), expected) << "case " << i;
    overlaps += expected ? 1 : 0;
  }
  EXPECT_NEAR(overlaps, 0.5 * kCases, 0.3 * kCases) << "one of the answers is hardly tested";
}

TEST(Overlap, TellsSlicesOfAHugeTensorApart) {
  std::array<std::byte, 1> start{};
  const auto whole = TensorView::contiguous(start.data(), DType::kF16, {}, {1 << 22, 2, 4096, 128});
  const TensorView keys = whole.slice(1, 0, 1).slice(2, 0, 100);
  EXPECT_FALSE(overlap(keys, whole.slice(1, 1, 1).slice(2, 0, 100)));
  EXPECT_FALSE(overlap(keys.slice(3, 0, 64), whole.slice(3, 64, 64)));
  EXPECT_TRUE(overlap(keys, whole.slice(2, 99, 5).slice(3, 127, 1)));
}

}  // namespace
}  // namespace qmill::test
