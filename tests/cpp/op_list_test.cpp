#include "models/op_list.h"

#include <gmock/gmock.h>

#include <array>
#include <string>
#include <vector>

#include "base/require.h"

namespace qmill::test {
namespace {

TEST(OpList, ChainsNeighboursAndNamesTheNextWeightUnlessOtherMemoryIsReadFirst) {
  const std::array<Weight, 4> weights{};
  const auto& [query, output, up, down] = weights;
  models::OpList list;
  std::vector<std::string> launched;
  const auto product = [&](const Weight& weight, size_t free_bytes) {
    list.add_product({.weights = {&weight, 1}}, {nullptr, free_bytes});
  };
  product(query, 900);
  list.add(/*reads_much=*/true, [&] { launched.emplace_back("attention"); });
  product(output, 800);
  list.add(/*reads_much=*/false, [&] { launched.emplace_back("norm"); });
  product(up, 500);
  product(down, 700);
  EXPECT_THAT(launched, testing::IsEmpty());

  std::vector<const Weight*> hints;
  list.launch([&](std::span<const MatmulArgs> chain, Workspace free) {
    launched.push_back(concat(chain.size(), " in ", free.bytes));
    hints.push_back(chain.back().prefetch);
  });
  EXPECT_THAT(launched,
              testing::ElementsAre("1 in 900", "attention", "1 in 800", "norm", "2 in 500"));
  EXPECT_THAT(hints, testing::ElementsAre(nullptr, &up, nullptr));
}

}  // namespace
}  // namespace qmill::test
