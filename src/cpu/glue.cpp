#include "cpu/glue.h"

#include <algorithm>
#include <cmath>

#include "base/integer.h"
#include "base/rows.h"
#include "cpu/activation.h"
#include "cpu/float_rows.h"

namespace qmill::cpu {
namespace {

float load_float(const TensorView& view, int64_t row, int64_t col) {
  float value = 0;
  load_floats(view, row * view.strides[0] + col, {&value, 1});
  return value;
}

void store_float(const TensorView& view, int64_t row, int64_t col, float value) {
  store_floats({&value, 1}, view, row * view.strides[0] + col);
}

}  // namespace

void select_rows(const SelectRowsArgs& args) {
  const int64_t cols = args.out.shape[1];
  for (int64_t i = 0; i < args.out.shape[0]; ++i) {
    const int32_t row = *row_of<int32_t>(args.rows, i);
    if (row >= 0 && row < args.x.shape[0]) {
      std::copy_n(row_of<float>(args.x, row), cols, row_of<float>(args.out, i));
    } else {
      std::fill_n(row_of<float>(args.out, i), cols, 0.0F);
    }
  }
}

void apply_gate(ThreadPool& pool, const GateArgs& args) {
  pool.run(args.out.shape[0], [&](int64_t token, int) {
    const float* gate = row_of<float>(args.gate, token);
    const float* up = row_of<float>(args.up, token);
    for (int64_t col = 0; col < args.out.shape[1]; ++col) {
      store_float(args.out, token, col, activate(args.activation, gate[col]) * up[col]);
    }
  });
}

void sigmoid_gate(ThreadPool& pool, const SigmoidGateArgs& args) {
  pool.run(args.x.shape[0], [&](int64_t token, int) {
    for (int64_t col = 0; col < args.x.shape[1]; ++col) {
      const float gate = load_float(args.gate, token, args.gate_col(col));
      store_float(args.x, token, col, load_float(args.x, token, col) * sigmoid(gate));
    }
  });
}

void scale_queries(ThreadPool& pool, const ScaleQueriesArgs& args) {
  pool.run(args.queries.shape[0], [&](int64_t token, int) {
    const float factor = args.factor(token);
    for (int64_t col = 0; factor != 1 && col < args.queries.shape[1]; ++col) {
      store_float(args.queries, token, col, factor * load_float(args.queries, token, col));
    }
  });
}

void rescale(ThreadPool& pool, const RescaleArgs& args) {
  constexpr int64_t kPiece = 4096;  // One row of logits is worth sharing among threads.
  const int64_t pieces = ceil_div(args.x.shape[1], kPiece);
  pool.run(args.x.shape[0] * pieces, [&](int64_t task, int) {
    float* x = row_of<float>(args.x, task / pieces);
    const int64_t first = task % pieces * kPiece;
    for (int64_t col = first; col < std::min(first + kPiece, args.x.shape[1]); ++col) {
      x[col] *= args.factor;
      if (args.soft_cap != 0) x[col] = args.soft_cap * std::tanh(x[col] / args.soft_cap);
    }
  });
}

void patch(const PatchArgs& args) {
  for (int64_t i = 0; i < args.patches.shape[0]; ++i) args.apply(i);
}

void record_tokens(const RecordTokensArgs& args) {
  for (int64_t row = 0; row < args.tokens.shape[0]; ++row) args.apply(row);
}

}  // namespace qmill::cpu
