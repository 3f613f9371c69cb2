// A task takes one value head through one sequence, token after token.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "cpu/activation.h"
#include "cpu/float_rows.h"
#include "cpu/recurrence.h"
#include "qmill/recurrence.h"

namespace qmill::cpu {
namespace {

using recurrence::GatedDeltaRule;
using recurrence::Parameter;
using recurrence::Rows;
using recurrence::Sequence;

/// One head of one token, with zeros after it.
using Head = std::array<float, GatedDeltaRuleArgs::kMaxHeadDim>;

Head load(const Parameter& from, int64_t offset, int count) {
  Head values{};
  load_floats({const_cast<void*>(from.data), from.dtype, Device::cpu()}, offset,
              std::span(values).first(count));
  return values;
}

float sum_of_squares(const Head& x) {
  return std::inner_product(x.begin(), x.end(), x.begin(), 0.0F);
}

Head l2_normalized(Head x, float scale) {
  scale /= std::sqrt(sum_of_squares(x) + GatedDeltaRule::kL2NormEps);
  for (float& value : x) value *= scale;
  return x;
}

struct Token {
  Head q, k, v;
  float decay, beta;
};

struct State {
  float* data;
  int64_t row_stride;
  int rows, cols;

  float* row(int i) const { return data + i * row_stride; }

  State copied_to(std::vector<float>& storage) const {
    for (int i = 0; i < rows; ++i) storage.insert(storage.end(), row(i), row(i) + cols);
    return {storage.data(), cols, rows, cols};
  }

  /// Takes in the token, and returns its output.
  Head step(const Token& token) const {
    Head update{}, out{};
    for (int i = 0; i < rows; ++i) {
      const float* const s = row(i);
      for (int j = 0; j < cols; ++j) update[j] += token.k[i] * s[j];
    }
    for (int j = 0; j < cols; ++j) update[j] = token.beta * (token.v[j] - token.decay * update[j]);
    for (int i = 0; i < rows; ++i) {
      float* const s = row(i);
      const float decay = token.decay, k = token.k[i], q = token.q[i];
      for (int j = 0; j < cols; ++j) {
        s[j] = decay * s[j] + k * update[j];
        out[j] += q * s[j];
      }
    }
    return out;
  }
};

void run_head(const GatedDeltaRule& op, const Sequence& sequence, int head) {
  const float rate = -std::exp(load(op.a_log, head, 1)[0]), dt_bias = load(op.dt_bias, head, 1)[0];
  const float query_scale = 1 / std::sqrt(static_cast<float>(op.key_dim));
  const Head norm_weight = op.z.data ? load(op.norm_weight, 0, op.value_dim) : Head{};

  State state{op.state_of(sequence.slot, head), op.state_row_stride, op.key_dim, op.value_dim};
  for (int i = 0; !sequence.resumes && i < state.rows; ++i)
    std::fill_n(state.row(i), state.cols, 0.0F);
  std::vector<float> draft_state;
  for (int t = 0; t < sequence.length; ++t) {
    if (t == op.batch.kept(sequence)) state = state.copied_to(draft_state);
    const auto input = [&](const Rows& rows, int64_t number, int size) {
      return load({rows.data, op.dtype}, rows.offset(sequence, t) + number * size, size);
    };
    Head out =
        state.step({.q = l2_normalized(input(op.q, op.key_head(head), op.key_dim), query_scale),
                    .k = l2_normalized(input(op.k, op.key_head(head), op.key_dim), 1),
                    .v = input(op.v, head, op.value_dim),
                    .decay = std::exp(rate * softplus(input(op.a, head, 1)[0] + dt_bias)),
                    .beta = sigmoid(input(op.b, head, 1)[0])});
    if (op.z.data != nullptr) {
      const Head z = input(op.z, head, op.value_dim);
      const float scale =
          1 / std::sqrt(sum_of_squares(out) / static_cast<float>(op.value_dim) + op.norm_eps);
      for (int j = 0; j < op.value_dim; ++j) {
        out[j] *= scale * norm_weight[j] * activate(Activation::kSilu, z[j]);
      }
    }
    store_floats(std::span(out).first(op.value_dim), {op.out.data, op.dtype, Device::cpu()},
                 op.out.offset(sequence, t) + int64_t{head} * op.value_dim);
  }
}

}  // namespace

void gated_delta_rule(ThreadPool& pool, const GatedDeltaRule& op) {
  pool.run(int64_t{op.batch.size} * op.value_heads, [&](int64_t task, int) {
    const Sequence sequence = op.batch[static_cast<int>(task / op.value_heads)];
    if (sequence.slot >= 0) run_head(op, sequence, static_cast<int>(task % op.value_heads));
  });
}

}  // namespace qmill::cpu
