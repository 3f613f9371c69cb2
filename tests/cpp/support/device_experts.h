#pragma once

#include <vector>

#include "qmill/experts.h"
#include "support/device_test.h"
#include "support/device_weight.h"
#include "support/matmul_problem.h"
#include "support/random.h"

namespace qmill::test {

/// Experts that own their buffer, between guards.
class DeviceExperts {
 public:
  /// `pack(e, weight)` fills an expert.
  template <class Pack>
  DeviceExperts(Context& ctx, WeightShape shape, int64_t cols, int64_t count, Pack pack)
      : experts_{{shape.format, shape.rows, cols, ctx.device()}, count},
        buffer_(ctx, packed_bytes(experts_)) {
    experts_.first.data = buffer_.data();
    synchronize(ctx);
    for (int64_t e = 0; e < count; ++e) pack(e, experts_[e]);
  }

  const ExpertWeights& experts() const { return experts_; }

 private:
  ExpertWeights experts_;
  GuardedBuffer buffer_;
};

inline std::vector<double> random_ids(Random& random, int64_t count, int64_t low, int64_t high) {
  std::vector<double> ids(count);
  for (double& id : ids) id = static_cast<double>(random.integer(low, high));
  return ids;
}

}  // namespace qmill::test
