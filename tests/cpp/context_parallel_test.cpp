#include "qmill/context_parallel.h"

#include <cmath>
#include <vector>

#include "support/device_tensor.h"
#include "support/device_test.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

using testing::ElementsAre;
using testing::NanSensitiveDoubleEq;
using testing::Pointwise;

class ContextParallel : public DeviceTest {};
QMILL_TEST_ON_EVERY_DEVICE(ContextParallel);

/// Values that every float type holds, with gaps and at an odd address.
DeviceTensor random_tensor(Context& ctx, Random& random, DType type,
                           const std::vector<int64_t>& shape) {
  DeviceTensor tensor(ctx, type, shape, {random.integer(0, 3), random.integer(0, 2)});
  std::vector<double> values(tensor.view().elements());
  for (double& value : values) value = static_cast<double>(random.integer(-255, 255));
  tensor.upload(values);
  return tensor;
}

TEST_P(ContextParallel, RandomHeadsReachTheirRanksAndComeBack) {
  for_random_cases(100, [&](Random& random, uint64_t) {
    const DType type = random.pick({DType::kF32, DType::kF16, DType::kBF16});
    const int64_t sharers = random.pick({1, 1, 2, 3});
    const int64_t ranks = sharers * random.integer(1, 4);
    const int64_t share = sharers == 1 ? random.integer(1, 3) : 1;
    const int64_t heads = ranks * share / sharers;
    const int64_t tokens = random.integer(1, 5);
    const int64_t dim = random.pick({1, 7, 16});
    const int rank = static_cast<int>(random.integer(0, ranks - 1));
    const bool apart = random.coin();

    const DeviceTensor x = random_tensor(ctx(), random, type, {tokens, heads, dim});
    const DeviceTensor slabs(ctx(), type, {ranks, tokens, share, dim}, {1, 3});
    const DeviceTensor own(ctx(), type, {tokens, share, dim});
    const TensorView own_view = apart ? own.view() : TensorView{};
    scatter_heads(ctx(), {x.view(), slabs.view(), own_view, rank});

    const std::vector<double> given = x.download();
    const int64_t width = share * dim;
    std::vector<double> expected(ranks * tokens * width, NAN);
    std::vector<double> expected_own(tokens * width, NAN);
    for (int64_t r = 0; r < ranks; ++r) {
      for (int64_t i = 0; i < tokens * width; ++i) {
        (apart && r == rank ? expected_own[i] : expected[r * tokens * width + i]) =
            given[i / width * heads * dim + r / sharers * width + i % width];
      }
    }
    EXPECT_THAT(slabs.download(), Pointwise(NanSensitiveDoubleEq(), expected));
    EXPECT_THAT(own.download(), Pointwise(NanSensitiveDoubleEq(), expected_own));

    if (sharers > 1) return;
    const DeviceTensor back(ctx(), type, {tokens, heads, dim}, {3, 1});
    gather_heads(ctx(), {slabs.view(), back.view(), own_view, rank});
    EXPECT_EQ(back.download(), given);
  });
}

TEST_P(ContextParallel, FiveTokensOnFourRanksAreCutAndJoined) {
  const std::vector<int32_t> map = piece_rows(std::vector{5, 0, 2}, 4);
  ASSERT_THAT(map, ElementsAre(0, 1, 5, 2, 3, 6, 4, -1, -1, -1, -1, -1));
  const auto rows = DeviceTensor::of(ctx(), DType::kI32, {4, 3}, {map.begin(), map.end()});

  const std::vector<double> tokens = {1, 2, 3, 4, 5, 6, 7};
  const auto whole = DeviceTensor::of(ctx(), DType::kF16, {7, 1, 1}, tokens);
  DeviceTensor pieces(ctx(), DType::kF16, {4, 3, 1, 1});
  cut_sequences(ctx(), {whole.view(), pieces.view(), rows.view()});
  EXPECT_THAT(pieces.download(), ElementsAre(1, 2, 6, 3, 4, 7, 5, 0, 0, 0, 0, 0));

  pieces.upload({1, 2, 6, 3, 4, 7, 5, NAN, NAN, NAN, NAN, NAN});
  const DeviceTensor joined(ctx(), DType::kF16, {7, 1, 1});
  join_sequences(ctx(), {pieces.view(), joined.view(), rows.view()});
  EXPECT_EQ(joined.download(), tokens);
}

TEST_P(ContextParallel, RejectsWrongArgumentsByName) {
  const DeviceTensor two_heads(ctx(), DType::kF16, {5, 2, 8});
  const DeviceTensor four_ranks(ctx(), DType::kF16, {4, 5, 1, 8});
  const TensorView x = two_heads.view();
  const TensorView slabs = four_ranks.view();
  const auto scattering = [&](const HeadExchangeArgs& args) {
    return [this, args] { scatter_heads(ctx(), args); };
  };
  EXPECT_THAT(scattering({x, slabs.slice(0, 0, 3)}), Rejects("cannot split 2 heads over 3 ranks"));
  EXPECT_THAT(scattering({x, slabs.slice(1, 0, 4)}), Rejects("must be f16 [4, 5, 1, 8]"));
  EXPECT_THAT(scattering({x, x}), Rejects("x must have 3 axes and the other 4"));
  EXPECT_THAT(scattering({x, slabs, x}), Rejects("own is f16[5, 2, 8]"));
  EXPECT_THAT(scattering({x, slabs, x.slice(1, 0, 1)}), Rejects("own overlaps x"));
  const TensorView second =
      TensorView::contiguous(slabs.slice(0, 1, 1).data, x.dtype, x.device, {5, 1, 8});
  for (const int rank : {0, 2}) {
    EXPECT_THAT(scattering({x, slabs, second, rank}), Rejects("own overlaps another rank's slab"));
  }
  EXPECT_NO_THROW(scatter_heads(ctx(), {x, slabs, second, 1}));
  EXPECT_THAT(scattering({x, slabs, {}, 4}), Rejects("rank is 4"));
  EXPECT_THAT([&] { gather_heads(ctx(), {slabs, x}); }, Rejects("cannot split 2 heads over 4"));
  EXPECT_THAT([&] { join_sequences(ctx(), {slabs, x}); }, Rejects("join_sequences: rows is"));
  EXPECT_THAT([] { piece_rows(std::vector{3, -1}, 2); }, Rejects("the length -1"));
  EXPECT_THAT([] { piece_rows(std::vector{1 << 30, 1 << 30}, 2); }, Rejects("32-bit rows"));
}

}  // namespace
}  // namespace qmill::test
