#include "plan/attention/row_pass.h"

namespace qmill::attn {

RowPass RowPass::of(const PrepareQkvArgs& args) {
  const auto sequence_stride = [](const TensorView& view) {
    return view.shape[0] == 1 ? 0 : view.strides[0];
  };
  RowPass pass{Problem::of(args),
               Preparation::of(args.rope, args.batch.rope_positions, args.cache, args.norm),
               HeadRows::of(args.out), element_of(args.out.dtype, args.out_bytes)};
  pass.bias = data_of<float>(args.bias);
  pass.bias_stride = args.bias.strides[0];
  pass.frequencies = data_of<float>(args.frequencies);
  pass.frequencies_stride = sequence_stride(args.frequencies);
  pass.table = data_of<float>(args.rope_table);
  pass.table_strides[0] = sequence_stride(args.rope_table);
  pass.table_strides[1] = args.rope_table.strides[1];
  pass.table_positions = pass.table != nullptr ? static_cast<int>(args.rope_table.shape[1]) : 0;
  pass.scale = data_of<float>(args.out_scale);
  pass.caches_unrotated = args.caches_unrotated;
  return pass;
}

RowPass RowPass::before_attention(const Problem& problem, const Preparation& preparation,
                                  void* data, DType type, int dim) {
  const HeadRows& queries = problem.queries;
  return {
      problem, preparation,
      HeadRows::of(TensorView::contiguous(data, type, {}, {queries.tokens, queries.heads, dim})),
      element_of(type)};
}

}  // namespace qmill::attn
