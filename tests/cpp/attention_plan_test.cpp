// GPU attention's work splits, checked on the host.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "plan/attention/plan.h"
#include "support/gpus.h"
#include "support/random.h"

namespace qmill::test {
namespace {

struct Sizes {
  int sequences;
  int queries;
  int keys;
  int heads;
  int kv_heads;
  int head_dim;
};

/// Without data, masks or bounds.
AttentionArgs args_of(const Sizes& sizes) {
  const auto heads = [&](int tokens, int count) {
    return TensorView::contiguous(nullptr, DType::kF16, Device::cuda(),
                                  {sizes.sequences, tokens, count, sizes.head_dim});
  };
  return {.q = heads(sizes.queries, sizes.heads),
          .k = heads(sizes.keys, sizes.kv_heads),
          .v = heads(sizes.keys, sizes.kv_heads),
          .out = heads(sizes.queries, sizes.heads)};
}

/// A block has room for one baton. It must pass that on before it waits for the previous block's.
testing::AssertionResult finishes_each_tile_once(const attn::Plan& plan) {
  const TileSchedule& schedule = plan.relay.schedule;
  std::vector<int> finished(plan.tiling.slots());
  TileSchedule::Piece passed{};  // Empty where there is no baton.
  for (int block = 0; block < plan.tile_clusters(); ++block) {
    auto offered = std::exchange(passed, {});
    for (int i = 0; i < schedule.pieces(block); ++i) {
      const TileSchedule::Piece piece = schedule.piece(block, i);
      if (piece.begin > 0) {
        if (offered.row_tile != piece.row_tile || offered.end != piece.begin)
          return testing::AssertionFailure() << "block " << block << " takes the wrong baton";
        offered = {};
      }
      if (piece.end == plan.relay.steps) {
        ++finished.at(piece.row_tile);
      } else if (i == 0 && piece.begin == 0) {
        passed = piece;
      } else {
        return testing::AssertionFailure() << "block " << block << " passes its baton on late";
      }
    }
    if (offered.end > 0)
      return testing::AssertionFailure() << "block " << block << " leaves a baton";
  }
  if (passed.end == 0 && std::ranges::count(finished, 1) == std::ssize(finished))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "a tile is not finished exactly once";
}

TEST(AttentionPlan, ARelayFinishesEachTileOnceAndFitsTheWorkspace) {
  int relays = 0;
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    Random random(seed);
    DeviceInfo device = kH100;
    device.multiprocessors = random.count(1, 144);
    const int kv_heads = random.count(1, 8);
    const auto problem = attn::Problem::of(args_of(
        {random.count(1, 6), random.count(1, 3000), random.count(1, 1 << random.count(1, 24)),
         kv_heads * random.count(1, 9), kv_heads, 8 * random.count(1, 64)}));
    const attn::Plan plan = plan_attention(problem, AttentionPath::kWgmma, device);
    if (plan.relay.steps == 0) continue;
    ++relays;
    SCOPED_TRACE(testing::Message() << "seed " << seed << ": " << describe(plan));
    ASSERT_TRUE(finishes_each_tile_once(plan));
    const int channels = std::min(plan.padded_dim, attn::kMaxSliceChannels);
    ASSERT_GE(
        attn::WorkspaceLayout::of(problem, device).bytes,
        attn::relay_row_bytes(channels) * attn::wgmma_rows(plan.padded_dim) * plan.tile_blocks);
  }
  EXPECT_GT(relays, 500);
}

TEST(AttentionPlan, EachGpuGetsKernelsThatItHas) {
  for (const DeviceInfo& device : kGpus) {
    const auto plan = [&](int queries) {
      return plan_attention(attn::Problem::of(args_of({2, queries, 700, 6, 3, 128})),
                            AttentionPath::kAuto, device);
    };
    EXPECT_EQ(plan(1500).tile_kernel,
              device.hopper ? attn::TileKernel::kWgmma : attn::TileKernel::kMma);
    EXPECT_TRUE(device.hopper || plan(1500).relay.steps == 0);
    EXPECT_EQ(plan(1).tile_kernel, attn::TileKernel::kNone);
  }
}

// These are the shapes of `TilesThatBlocksPassOnMatch`.
TEST(AttentionPlan, AShortLastWaveGetsARelayUnlessTheMaskIsCausal) {
  for (const int head_dim : {64, 128, 256, 512}) {
    const int heads = head_dim == 64 ? 10 : 6;
    AttentionArgs args = args_of({2, 1500, 700, heads, heads / 2, head_dim});
    for (const bool causal : {false, true}) {
      args.causal = causal;
      const attn::Plan plan = plan_attention(attn::Problem::of(args), AttentionPath::kAuto, kH100);
      EXPECT_EQ(plan.relay.steps > 0, !causal) << describe(plan);
    }
  }
}

// These are the shapes of `TilesThatClustersShareMatch`.
TEST(AttentionPlan, LongProblemsRunInClusters) {
  for (const int head_dim : {64, 128, 256, 512}) {
    for (const bool causal : {false, true}) {
      AttentionArgs args = args_of({2, 1500, 2100, 16, 2, head_dim});
      args.causal = causal;
      const attn::Plan plan = plan_attention(attn::Problem::of(args), AttentionPath::kAuto, kH100);
      EXPECT_EQ(plan.tile_cluster, 2) << describe(plan);
      EXPECT_EQ(plan.tile_blocks, kH100.multiprocessors);
    }
  }
}

TEST(AttentionPlan, AQuantizedCacheNeedsNoRoomForARelay) {
  auto problem = attn::Problem::of(args_of({2, 1500, 700, 6, 3, 128}));
  EXPECT_GT(attn::WorkspaceLayout::of(problem, kH100).bytes, 0);
  problem.keys.type = DType::kU8;
  problem.keys.encoding = KvType::kInt8;
  EXPECT_EQ(attn::WorkspaceLayout::of(problem, kH100).bytes, 0);
}

/// A ragged batch over a cache, with heads of 128 or 512 channels and its bounds in host memory.
class DecodeStep {
 public:
  DecodeStep(std::vector<int> lengths, const std::vector<int>& tokens, int heads, int kv_heads,
             int head_dim = 128)
      : lengths_(std::move(lengths)) {
    for (const int count : tokens) starts_.push_back(starts_.back() + count);
    const int sequences = static_cast<int>(lengths_.size());
    problem =
        attn::Problem::of(args_of({sequences, starts_.back(), 1 << 20, heads, kv_heads, head_dim}));
    problem.batch.queries.starts = starts_.data();
    problem.batch.keys.lengths = lengths_.data();
    problem.batch.max_queries = std::ranges::max(tokens);
    problem.batch.ragged = problem.batch.paged = problem.prepares = true;
  }

  attn::Problem problem{};

  /// Of each block, its pieces that are work.
  std::vector<std::vector<attn::DecodePiece>> pieces(const attn::Plan& plan) const {
    if (plan.small_blocks) return pieces<128, false, true>(plan);
    if (plan.turing)
      return plan.padded_dim == 128 ? pieces<128, true>(plan) : pieces<512, true>(plan);
    return plan.padded_dim == 128 ? pieces<128, false>(plan) : pieces<512, false>(plan);
  }

  template <int Dim, bool Turing, bool Small = false>
  std::vector<std::vector<attn::DecodePiece>> pieces(const attn::Plan& plan) const {
    constexpr attn::DecodeShape kNarrow{
        .dim = Dim, .wide = false, .turing = Turing, .small = Small};
    constexpr attn::DecodeShape kWide{.dim = Dim, .wide = true, .turing = Turing};
    const attn::DecodeSplit& split = plan.decode;
    std::vector<std::vector<attn::DecodePiece>> found(split.blocks);
    for (int block = 0; block < split.blocks; ++block) {
      const auto both = plan.decode_shape().wide ? split.pieces<kWide>(problem, block)
                                                 : split.pieces<kNarrow>(problem, block);
      for (const attn::DecodePiece& piece : {both.whole, both.split}) {
        if (piece.exists() &&
            piece.part < split.parts_for(plan.decode_shape(), tokens(piece.sequence_index)))
          found[block].push_back(piece);
      }
    }
    return found;
  }

  int tokens(int sequence) const { return starts_[sequence + 1] - starts_[sequence]; }

  /// The most work that any block has, in keys for all heads of a group.
  int most_keys(const attn::Plan& plan) const {
    int most = 0;
    for (const auto& block : pieces(plan)) {
      int keys = 0;
      for (const attn::DecodePiece& piece : block) {
        const int parts = plan.decode.parts_for(plan.decode_shape(), tokens(piece.sequence_index));
        keys += lengths_[piece.sequence_index] / piece.splits / parts;
      }
      most = std::max(most, keys);
    }
    return most;
  }

 private:
  std::vector<int> lengths_;
  std::vector<int> starts_ = {0};
};

TEST(AttentionPlan, DecodeBlocksTakeEachSplitOnceAndShareNoSlot) {
  int split_units = 0;
  for (uint64_t seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    DeviceInfo device = seed < 400 ? kH100 : kT4;
    device.multiprocessors = random.count(1, 144);
    const int most = random.pick({1, random.count(2, 20)});
    std::vector<int> lengths, tokens = {most};
    for (int s = random.count(0, random.pick({3, 80})); s > 0; --s)
      tokens.push_back(random.count(0, most));
    for (const int count : tokens)
      lengths.push_back(count + random.count(0, 1 << random.count(4, 19)));
    const int kv_heads = random.count(1, 8);
    const int group = random.count(1, 20);
    const DecodeStep step(lengths, tokens, kv_heads * group, kv_heads, random.pick({128, 512}));
    const attn::Plan plan = plan_attention(step.problem, AttentionPath::kAuto, device);
    const attn::DecodeSplit& split = plan.decode;
    ASSERT_EQ(plan.tile_kernel != attn::TileKernel::kNone, most > split.max_tokens);
    if (plan.tile_kernel != attn::TileKernel::kNone) {
      ASSERT_EQ(plan.tiling.min_tokens, split.max_tokens + 1);
    }

    std::map<std::tuple<int, int, int>, std::vector<attn::DecodePiece>> units;
    for (const auto& block : step.pieces(plan)) {
      for (const attn::DecodePiece& piece : block)
        units[{piece.sequence_index, piece.kv_head, piece.part}].push_back(piece);
    }
    int expected = 0;
    for (const int count : tokens) {
      if (count < 1 || count > split.max_tokens) continue;
      const int parts = split.parts_for(plan.decode_shape(), count),
                heads = split.part_heads[count - 1];
      ASSERT_LE(count * heads, plan.decode_shape().rows());
      ASSERT_LE(count, plan.decode_shape().tokens());
      ASSERT_EQ(ceil_div(group, heads), parts);
      expected += kv_heads * parts;
    }
    ASSERT_EQ(std::ssize(units), expected);

    const attn::DecodeShape shape = plan.decode_shape();
    const size_t room = attn::WorkspaceLayout::of(step.problem, device).queries_offset /
                        (shape.rows() * shape.partial_bytes());
    std::set<int> slots;
    for (const auto& [unit, pieces] : units) {
      split_units += pieces.size() > 1;
      for (const attn::DecodePiece& piece : pieces) {
        ASSERT_LT(piece.kv_head, kv_heads);
        ASSERT_EQ(piece.splits, std::ssize(pieces));
        ASSERT_LT(piece.split, piece.splits);
        ASSERT_EQ(piece.first_slot, pieces[0].first_slot);
        if (piece.splits == 1) continue;
        ASSERT_LT(piece.split * shape.warps() * shape.tile_keys(), lengths[piece.sequence_index]);
        const int slot = piece.first_slot + piece.split;
        ASSERT_TRUE(slots.insert(slot).second && slot >= 0 && std::cmp_less(slot, room)) << slot;
      }
    }
  }
  EXPECT_GT(split_units, 1000);
}

TEST(AttentionPlan, ALongSequenceSpreadsOverTheGpuWhateverIsBesideIt) {
  constexpr int kLong = 32768, kShort = 100, kKvHeads = 8;
  for (const int tokens : {1, 4, 16}) {
    for (const int others : {0, 7, 8, 15, 16, 63, 255}) {
      std::vector<int> lengths(others + 1, kShort);
      lengths[others / 2] = kLong;
      const DecodeStep step(lengths, std::vector(others + 1, tokens), 32, kKvHeads);
      const attn::Plan plan = plan_attention(step.problem, AttentionPath::kAuto, kH100);
      EXPECT_LE(step.most_keys(plan), kLong / (kH100.multiprocessors / kKvHeads) + kShort)
          << describe(plan);
    }
  }
}

TEST(AttentionPlan, SequencesOfAboutOneLengthKeepTheBlocksAboutEquallyBusy) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    Random random(seed);
    std::vector<int> lengths(random.pick({2, 4, 8}));
    for (int& length : lengths) length = random.count(10000, 11000);
    const DecodeStep step(lengths, std::vector(lengths.size(), 1), 32, 8);
    const attn::Plan plan = plan_attention(step.problem, AttentionPath::kAuto, kH100);
    const int even = 11000 * static_cast<int>(lengths.size()) / plan.decode.head_slots;
    ASSERT_LE(step.most_keys(plan), even * 8 / 7) << "seed " << seed;
  }
}

/// The formulas of `AttentionMask` and `BlockSparsity`, under a causal mask.
bool sees(const AttentionMask& mask, int heads, const attn::Query& query, int key) {
  const int behind = query.position - key;
  if (behind < 0 || (mask.window > 0 && behind >= mask.window && key >= mask.sink_tokens))
    return false;
  const auto& [size, local, stride, per_head] = mask.blocks;
  const int step = per_head ? std::max(1, stride / heads) : 0;
  return query.position / size - key / size < local ||
         (key / size + query.head * step + 1) % stride == 0;
}

TEST(AttentionPlan, AWalkSkipsNoVisibleKeyAndMasksWhereItMust) {
  constexpr int kChunk = 64;
  enum class Visit : uint8_t { kSkipped, kMasked, kWhole };
  for (uint64_t seed = 0; seed < 3000; ++seed) {
    Random random(seed);
    const int heads = random.count(1, 40);
    const int keys = random.count(1, 1200);
    AttentionArgs args = args_of({1, random.count(1, 1300), keys, heads, heads, 64});
    args.causal = true;
    args.mask.blocks = {random.count(1, random.pick({4, 200})), random.count(1, 5),
                        random.count(1, random.pick({4, 40})), random.coin()};
    if (random.coin()) {
      args.mask.window = random.count(1, 700);
      args.mask.sink_tokens = random.count(0, 200);
    }
    const auto problem = attn::Problem::of(args);
    const auto tiling = attn::QueryTiling::of(problem, random.pick({1, 16, 128}), 64);
    const attn::QueryTile tile = tiling.tile(problem, random.count(0, tiling.slots() - 1));
    const attn::Visibility& rules = problem.visibility;

    std::vector<Visit> visits(ceil_div(keys, kChunk));
    const attn::KeyWalk<kChunk> walk(rules, tile);
    for (int chunk = walk.skip_hidden(rules, tile, 0); walk.start(chunk) >= 0;
         chunk = walk.skip_hidden(rules, tile, chunk + 1)) {
      const int start = walk.start(chunk);
      const bool whole = walk.sees_all(rules, tile, start, std::min(start + kChunk, keys));
      ASSERT_EQ(std::exchange(visits.at(start / kChunk), whole ? Visit::kWhole : Visit::kMasked),
                Visit::kSkipped)
          << "seed " << seed;
    }
    for (const int row : {0, random.count(0, tiling.rows(tile) - 1), tiling.rows(tile) - 1}) {
      const attn::Query query = tiling.query(tile, row);
      for (int key = 0; key < keys; ++key) {
        const Visit visit = visits[key / kChunk];
        const int origin = std::min(key / kChunk * kChunk, keys - kChunk);
        const bool kept = (rules.bits<uint64_t>(query, origin) >> (key - origin) & 1) != 0;
        ASSERT_EQ(visit == Visit::kWhole || (visit == Visit::kMasked && kept),
                  sees(args.mask, heads, query, key))
            << "seed " << seed << ", row " << row << ", key " << key;
      }
    }
  }
}

}  // namespace
}  // namespace qmill::test
