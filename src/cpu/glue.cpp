#include "cpu/glue.h"

#include <algorithm>
#include <cmath>

#include "base/float16.h"
#include "base/rows.h"

namespace qmill::cpu {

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

void silu_gate(ThreadPool& pool, const SiluGateArgs& args) {
  pool.run(args.out.shape[0], [&](int64_t token, int) {
    const float* gate = row_of<float>(args.gate, token);
    const float* up = row_of<float>(args.up, token);
    for (int64_t col = 0; col < args.out.shape[1]; ++col) {
      const float value = gate[col] / (1 + std::exp(-gate[col])) * up[col];
      if (args.out.dtype == DType::kF32) {
        row_of<float>(args.out, token)[col] = value;
      } else {
        row_of<BFloat16>(args.out, token)[col] = BFloat16::from_float(value);
      }
    }
  });
}

void advance(const AdvanceArgs& args) {
  uint32_t& step = *row_of<uint32_t>(args.step);
  int32_t* record = row_of<int32_t>(args.history, step++ % args.history.shape[0]);
  for (int64_t row = 0; row < args.tokens.shape[0]; ++row) {
    record[row] = *row_of<int32_t>(args.tokens, row);
    ++*row_of<int32_t>(args.lengths, row);
  }
}

}  // namespace qmill::cpu
