#include "models/op_list.h"

#include <gmock/gmock.h>

#include <array>
#include <vector>

namespace qmill::test {
namespace {

TEST(OpList, NamesTheNextWeightUnlessOtherMemoryIsReadFirst) {
  const std::array<Weight, 4> weights{};
  const auto& [query, output, up, down] = weights;
  const models::OpList::Reads attention{.other_memory = true}, norm{};
  models::OpList list;
  std::vector<const Weight*> hints;
  for (const models::OpList::Reads& reads :
       std::vector<models::OpList::Reads>{{&query}, attention, {&output}, norm, {&up}, {&down}}) {
    list.add(reads, [&](const Weight* hint) { hints.push_back(hint); });
  }
  EXPECT_THAT(hints, testing::IsEmpty());
  list.launch();
  EXPECT_THAT(hints, testing::ElementsAre(nullptr, &output, &up, &up, &down, nullptr));
}

}  // namespace
}  // namespace qmill::test
