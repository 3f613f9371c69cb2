#include "support/matmul_problem.h"

#include <algorithm>
#include <cmath>
#include <ostream>

#include "qmill/scaled.h"
#include "support/random.h"

namespace qmill::test {
namespace {

constexpr int64_t kDistinctRows = 48;
constexpr int64_t kDistinctTokens = 12;
constexpr double kCodeSize = 64;  ///< Of 8-bit codes that have scales.

/// Each of `distinct` sources in order, and then random ones. Neighbours always differ.
std::vector<int64_t> draw_sources(int64_t count, int64_t distinct, Random& random) {
  std::vector<int64_t> sources(count);
  for (int64_t i = 0; i < count; ++i) {
    sources[i] = i < distinct ? i : (sources[i - 1] + random.integer(1, distinct - 1)) % distinct;
  }
  return sources;
}

template <class T>
std::vector<T> expand(const std::vector<T>& distinct, const std::vector<int64_t>& sources,
                      size_t length) {
  std::vector<T> all;
  all.reserve(sources.size() * length);
  for (const int64_t source : sources) {
    const T* row = &distinct[source * length];
    all.insert(all.end(), row, row + length);
  }
  return all;
}

std::ostream& operator<<(std::ostream& out, Placement placement) {
  if (placement.offset != 0) out << " offset " << placement.offset;
  if (placement.row_gap != 0) out << " gap " << placement.row_gap;
  return out;
}

}  // namespace

int64_t MatmulCase::rows() const {
  int64_t total = 0;
  for (const WeightShape& weight : weights) total += weight.rows;
  return total;
}

std::ostream& operator<<(std::ostream& out, const MatmulCase& c) {
  out << c.tokens << " tokens x " << c.cols << " cols x";
  for (const WeightShape& weight : c.weights) out << ' ' << weight.rows << ' ' << weight.format;
  out << ", x " << c.x_type << c.x_placement << ", y " << c.y_type << c.y_placement;
  if (c.norm) out << ", norm";
  if (c.bias) out << ", bias";
  if (c.gate != Activation::kNone) out << (c.gate == Activation::kSilu ? ", silu" : ", gelu");
  if (c.accumulate) out << ", accumulate";
  return out << ", weights of " << c.weight_scales[0] << ", seed " << c.seed;
}

MatmulProblem::MatmulProblem(const MatmulCase& c) : spec(c) {
  Random random(c.seed);
  for (const auto [format, rows] : c.weights) {
    std::vector<std::byte>& distinct = distinct_blocks.emplace_back();
    std::vector<float>& scales = distinct_scales.emplace_back();
    const int64_t row_scales = needs_scales(format) ? count_outer_scales(format, c.cols) : 0;
    for (int64_t row = 0; row < std::min(rows, kDistinctRows); ++row) {
      const double scale = c.weight_scales[row % c.weight_scales.size()];
      const std::vector<std::byte> drawn =
          random_blocks(format, 1, c.cols, random, row_scales > 0 ? kCodeSize : scale);
      for (int64_t i = 0; i < row_scales; ++i)
        scales.push_back(static_cast<float>(scale / kCodeSize * std::exp2(random.uniform(-4, 1))));
      distinct.insert(distinct.end(), drawn.begin(), drawn.end());
    }
    row_sources.push_back(draw_sources(rows, kDistinctRows, random));
  }

  const int64_t tokens = std::min(c.tokens, kDistinctTokens);
  distinct_x = random.normals(tokens * c.cols);
  for (int64_t token = 0; c.edit_x && token < tokens; ++token) {
    c.edit_x(token, std::span(distinct_x).subspan(token * c.cols, c.cols));
  }
  distinct_x = rounded(c.x_type, distinct_x);
  token_sources = draw_sources(c.tokens, kDistinctTokens, random);

  if (c.norm) norm_weight = rounded(DType::kF32, random.normals(c.cols, 0.5, 1));
  if (c.bias) bias = rounded(DType::kF32, random.normals(c.rows()));
  if (c.accumulate) {
    residual = rounded(c.y_type, random.normals(c.tokens * c.outputs(), c.residual_scale));
  }
}

std::vector<std::byte> MatmulProblem::blocks(size_t index) const {
  return expand(distinct_blocks[index], row_sources[index],
                row_bytes(spec.weights[index].format, spec.cols));
}

void MatmulProblem::pack(Context& ctx, size_t index, const Weight& weight) const {
  std::vector<std::byte> codes = blocks(index);
  if (!needs_scales(weight.format)) return pack_weight(ctx, codes, weight);
  const int64_t count = count_outer_scales(weight.format, weight.cols);
  std::vector<float> scales = expand(distinct_scales[index], row_sources[index], count);
  const ScaledTensors tensors{
      .format = weight.format == Format::kI8 ? Format::kI8 : Format::kF8_E4M3,
      .codes = TensorView::contiguous(codes.data(), DType::kU8, {}, {weight.rows, weight.cols}),
      .scales = TensorView::contiguous(scales.data(), DType::kF32, {}, {weight.rows, count})};
  pack_weight(ctx, tensors, weight);
}

std::vector<double> MatmulProblem::x() const {
  return expand(distinct_x, token_sources, spec.cols);
}

}  // namespace qmill::test
