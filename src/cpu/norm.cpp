#include "cpu/norm.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "base/rows.h"
#include "cpu/float_rows.h"

namespace qmill::cpu {
namespace {

constexpr int64_t kRunCols = 256;

/// Calls `body(first_col, values)` with each run of a row of `x`.
template <class Body>
void for_each_run(const TensorView& x, int64_t row, const Body& body) {
  std::array<float, kRunCols> run{};
  for (int64_t first = 0; first < x.shape[1]; first += kRunCols) {
    const std::span values(run.data(), std::min(kRunCols, x.shape[1] - first));
    load_floats(x, row * x.strides[0] + first, values);
    body(first, values);
  }
}

}  // namespace

void rms_norm(ThreadPool& pool, const RmsNormArgs& args) {
  const float* weight = row_of<float>(args.weight);
  pool.run(args.x.shape[0], [&](int64_t token, int) {
    double squares = 0;
    for_each_run(args.x, token, [&](int64_t, std::span<float> x) {
      for (const double value : x) squares += value * value;
    });
    const double scale = 1 / std::sqrt(squares / args.x.shape[1] + args.eps);
    for_each_run(args.x, token, [&](int64_t first, std::span<float> x) {
      const int64_t offset = token * args.y.strides[0] + first;
      std::array<float, kRunCols> before{};
      if (args.accumulate) load_floats(args.y, offset, std::span(before).first(x.size()));
      for (size_t i = 0; i < x.size(); ++i) {
        x[i] = (before[i] + static_cast<float>(x[i] * scale) * weight[first + i]) * args.scale;
      }
      store_floats(x, args.y, offset);
    });
  });
}

void add_normed_sum(ThreadPool& pool, const AddNormedSumArgs& args) {
  const int64_t cols = args.residual.shape[1];
  pool.run(args.residual.shape[0], [&](int64_t token, int) {
    AddNormedSumArgs::Moments sums = {};
    for (int64_t col = 0; col < cols; ++col)
      AddNormedSumArgs::add_moments(sums, args.load(token, col));
    const auto factors = args.factors(sums);
    for (int64_t col = 0; col < cols; ++col)
      args.store(factors, AddNormedSumArgs::terms_of(args.load(token, col)), token, col);
  });
}

}  // namespace qmill::cpu
