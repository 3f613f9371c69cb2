#include "qmill/kv_cache.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/integer.h"
#include "support/attention_rules.h"
#include "support/device_rope.h"
#include "support/device_test.h"
#include "support/kv_pages.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

/// A cache whose slots hold NaN until they are written, and a view of it from the host.
class TestCache {
 public:
  TestCache(Context& ctx, const PagesSpec& spec, KvType value_type, Random& random)
      : ctx_(ctx),
        spec_(spec),
        random_(random),
        keys_(ctx, spec, {}, random),
        values_(ctx, {value_type, spec.fixed_scale, spec.pages, spec.kv_heads, spec.head_dim}, {},
                random) {}

  static TestCache random(Context& ctx, Random& random) {
    const KvType type = random.pick(kKvTypes);
    const KvType other = random.pick({type, KvType::kInt8, KvType::kFp8, KvType::kNvfp4});
    const PagesSpec spec{type, 0, random.count(1, 3), random.count(1, 3),
                         random.pick({64, 128, random.count(2, kMaxHeadDim)})};
    return {ctx, spec, is_quantized(type) ? other : type, random};
  }

  KvCache cache() const { return {keys_.pages(), values_.pages(), spec_.head_dim}; }
  int slot_count() const { return spec_.pages * kPageTokens; }
  bool has(double slot) const { return slot >= 0 && slot < slot_count(); }

  /// Different slots in random order. With `strays`, a few are ones that the cache lacks.
  std::vector<double> draw_slots(int count, bool strays) {
    std::vector<double> slots(slot_count());
    std::iota(slots.begin(), slots.end(), 0);
    for (int i = 1; i < slot_count(); ++i) std::swap(slots[i], slots[random_.integer(0, i)]);
    slots.resize(count);
    for (double& slot : slots) {
      if (strays && random_.count(0, 9) == 0) slot = random_.pick({-1, slot_count(), INT32_MAX});
    }
    return slots;
  }

  /// Writes random tokens of about `size` to slots that held none, and checks every slot.
  void write(const std::vector<double>& slots, double size = 1) {
    const DType type = size == 1 ? random_float_type(random_) : DType::kF32;
    const int64_t count = std::ssize(slots) * spec_.kv_heads * spec_.head_dim;
    const Both tokens = {rounded(type, random_.normals(count, size)),
                         rounded(type, random_.normals(count, size))};
    const auto upload = [&](const std::vector<double>& values) {
      return DeviceTensor::of(ctx_, type, shape(slots), values, random_placement(random_));
    };
    Expectation expected(*this);
    write_cache(ctx_, {cache(), integers(slots).view(), upload(tokens[0]).view(),
                       upload(tokens[1]).view()});
    for_each_head(slots, [&](int member, size_t token, int head) {
      const auto first = tokens[member].begin() + (token * spec_.kv_heads + head) * spec_.head_dim;
      expected.set(member, slots[token], head, {first, first + spec_.head_dim}, true);
    });
    expected.check();
  }

  /// Reading gives what the decoder of the tests gives, and zeros for slots that the cache lacks.
  void read(const std::vector<double>& slots) {
    const DType type = random_float_type(random_);
    const DeviceTensor keys(ctx_, type, shape(slots), random_placement(random_));
    const DeviceTensor values(ctx_, type, shape(slots), random_placement(random_));
    read_cache(ctx_, {cache(), integers(slots).view(), keys.view(), values.view()});
    const Both got = {keys.download(), values.download()}, stored = download();
    for_each_head(slots, [&](int member, size_t token, int head) {
      const Head wanted = head_of(stored, member, slots[token], head);
      for (int i = 0; i < spec_.head_dim; ++i) {
        ASSERT_NEAR(got[member][(token * spec_.kv_heads + head) * spec_.head_dim + i], wanted[i],
                    rounding_error(type, wanted[i]) + 0x1p-23 * std::abs(wanted[i]));
      }
    });
  }

  /// `from` has a slot for each target, or for each of its heads. With `shifts`, keys are turned.
  void move(const std::vector<double>& from, const std::vector<double>& to,
            const std::vector<double>& shifts = {}) {
    const int64_t lists = from.size() == to.size() ? 1 : spec_.kv_heads;
    const int width = spec_.head_dim / 2 * 2;
    const auto sources = DeviceTensor::of(ctx_, DType::kI32, {std::ssize(to), lists}, from);
    const DeviceTensor targets = integers(to), turns = integers(shifts);
    const DeviceTensor frequencies = device_frequencies(ctx_, width);
    MoveCacheArgs args{cache(), sources.view(), targets.view()};
    if (!shifts.empty()) {
      args.rope = {.frequencies = frequencies.view(), .hadamard = random_.coin()};
      args.shifts = turns.view();
    }
    const auto mix = [&](const Head& head) {
      return args.rope.hadamard ? mixed(head, width, false) : head;
    };
    const Both before = download();
    Expectation expected(*this);
    const GuardedBuffer workspace(ctx_, move_cache_workspace_bytes(ctx_, args));
    move_cache(ctx_, args, workspace.workspace());
    for_each_head(to, [&](int member, size_t token, int head) {
      Head moved = head_of(before, member, from[token * lists + head % lists], head);
      const bool shifted = member == 0 && !shifts.empty();
      if (shifted) moved = mix(rotated(mix(moved), shifts[token], width, kRopeBase, false));
      expected.set(member, to[token], head, moved, shifted);
    });
    expected.check();
  }

  int kv_heads() const { return spec_.kv_heads; }

 private:
  /// The keys and the values.
  using Both = std::array<std::vector<double>, 2>;

  /// What every slot should hold: at first, what it holds now.
  class Expectation {
   public:
    explicit Expectation(const TestCache& cache) : cache_(cache), values_(cache.download()) {
      for (const int member : {0, 1}) bounds_[member].resize(values_[member].size());
    }

    void set(int member, double slot, int head, Head value, bool rounds) {
      if (!cache_.has(slot)) return;
      const TestPages& pages = cache_.pages(member);
      const int64_t start = cache_.start(member, slot, head);
      value.resize(pages.channels());
      std::ranges::copy(value, values_[member].begin() + start);
      if (rounds) std::ranges::copy(pages.error_bounds(value), bounds_[member].begin() + start);
    }

    void check() const {
      const Both got = cache_.download();
      for (const int member : {0, 1}) {
        for (size_t i = 0; i < got[member].size(); ++i) {
          const double wanted = values_[member][i];
          if (std::isnan(wanted) && std::isnan(got[member][i])) continue;
          ASSERT_NEAR(got[member][i], wanted, bounds_[member][i])
              << "element " << i << " of type "
              << static_cast<int>(cache_.pages(member).pages().type);
        }
      }
    }

   private:
    const TestCache& cache_;
    Both values_, bounds_;
  };

  const TestPages& pages(int member) const { return member == 0 ? keys_ : values_; }
  Both download() const { return {keys_.download(), values_.download()}; }

  int64_t start(int member, double slot, int head) const {
    const auto index = static_cast<int64_t>(slot);
    const int64_t row =
        (index / kPageTokens * spec_.kv_heads + head) * kPageTokens + index % kPageTokens;
    return row * pages(member).channels();
  }

  Head head_of(const Both& stored, int member, double slot, int head) const {
    if (!has(slot)) return Head(spec_.head_dim);
    const auto first = stored[member].begin() + start(member, slot, head);
    return {first, first + spec_.head_dim};
  }

  template <class Visitor>
  void for_each_head(const std::vector<double>& slots, const Visitor& visit) const {
    for (const int member : {0, 1}) {
      for (size_t token = 0; token < slots.size() && !testing::Test::HasFailure(); ++token) {
        for (int head = 0; head < spec_.kv_heads; ++head) visit(member, token, head);
      }
    }
  }

  std::vector<int64_t> shape(const std::vector<double>& slots) const {
    return {std::ssize(slots), spec_.kv_heads, spec_.head_dim};
  }
  DeviceTensor integers(const std::vector<double>& values) const {
    return DeviceTensor::of(ctx_, DType::kI32, {std::ssize(values)}, values);
  }

  Context& ctx_;
  PagesSpec spec_;
  Random& random_;
  TestPages keys_, values_;
};

class Cache : public DeviceTest {};
QMILL_TEST_ON_EVERY_DEVICE(Cache);

TEST_P(Cache, RandomWritesAreRoundedAndReadBack) {
  for_random_cases(30, [&](Random& random, uint64_t) {
    TestCache cache = TestCache::random(ctx(), random);
    const std::vector<double> slots = cache.draw_slots(random.count(0, cache.slot_count()), true);
    cache.write(slots);
    cache.read(slots);
  });
}

TEST_P(Cache, RandomMovesTakeWhatTheSlotsHeldBefore) {
  for_random_cases(30, [&](Random& random, uint64_t) {
    TestCache cache = TestCache::random(ctx(), random);
    cache.write(cache.draw_slots(cache.slot_count(), false));
    const std::vector<double> to = cache.draw_slots(random.count(1, cache.slot_count()), true);
    std::vector<double> from(to.size() * random.pick({1, cache.kv_heads()}));
    std::vector<double> shifts(random.coin() ? to.size() : 0);
    for (double& slot : from) slot = random.count(-1, cache.slot_count());
    for (double& shift : shifts) shift = random.count(-5000, 5000);
    cache.move(from, to, shifts);
  });
}

TEST_P(Cache, QuantizedTypesTakeValuesOfAnySize) {
  Random random(1);
  for (const KvType type : {KvType::kInt8, KvType::kFp8, KvType::kNvfp4}) {
    for (const double size : {0.0, 1e-30, 1e30}) {
      TestCache cache(ctx(), {type, 0, 1, 2, 72}, type, random);
      cache.write(cache.draw_slots(9, false), size);
    }
  }
}

TEST_P(Cache, NoTokensAndSeventyThousandMatch) {
  Random random(1);
  for (const int tokens : {0, 70000}) {
    const int pages = ceil_div(tokens + 1, kPageTokens);
    TestCache cache(ctx(), {KvType::kInt8, 0, pages, 1, 2}, KvType::kInt8, random);
    const std::vector<double> slots = cache.draw_slots(tokens, false);
    cache.write(slots);
    cache.read(slots);
    cache.move({slots.rbegin(), slots.rend()}, slots);
  }
}

}  // namespace
}  // namespace qmill::test
