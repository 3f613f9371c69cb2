#include "base/rows.h"
#include "cpu/weights/weights.h"

namespace qmill::cpu {
namespace {

template <class T>
void reorder_row(const ReorderArgs& args, const T* from, T* to) {
  for (int64_t i = 0; i < args.out.shape[1]; ++i)
    to[i] = args.columns[i] < 0 ? T{} : from[args.columns[i]];
}

}  // namespace

void reorder_inputs(ThreadPool& pool, const ReorderArgs& args) {
  pool.run(args.x.shape[0], [&](int64_t token, int) {
    if (args.x.dtype == DType::kF32) {
      reorder_row(args, row_of<float>(args.x, token), row_of<float>(args.out, token));
    } else {
      reorder_row(args, row_of<uint16_t>(args.x, token), row_of<uint16_t>(args.out, token));
    }
  });
  if (args.norm_weight == nullptr) return;
  reorder_row(args, args.norm_weight, args.norm_out);
  for (int64_t i = 0; i < args.out.shape[1]; ++i) args.norm_out[i] *= args.norm_factor;
}

}  // namespace qmill::cpu
