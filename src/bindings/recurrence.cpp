#include "qmill/recurrence.h"

#include "bindings/contexts.h"
#include "bindings/tensors.h"
#include "runtime/runtime.h"

namespace qmill::bindings {
namespace {

RecurrentBatch batch_of(const OptionalTensor& ends, const OptionalTensor& lengths,
                        const OptionalTensor& slots, const OptionalTensor& resumed, bool resume) {
  return {view_of("ends", ends), view_of("lengths", lengths), view_of("slots", slots), resume,
          view_of("resume", resumed)};
}

/// The ops do not write padding, and a new tensor must not show what its memory held before.
void clear_padding(Context& ctx, const RecurrentBatch& batch, const TensorView& out) {
  if (batch.ends.present() || batch.lengths.present() || batch.slots.present()) {
    fill_bytes(ctx, out.data, 0, out.elements() * size_of(out.dtype));
  }
}

void scan(const OptionalTensor& x, const OptionalTensor& decay_param, const OptionalTensor& gate_x,
          const OptionalTensor& gate_a, const OptionalTensor& gate_x_bias,
          const OptionalTensor& gate_a_bias, const OptionalTensor& gates,
          const OptionalTensor& gates_bias, const OptionalTensor& y, const OptionalTensor& y_bias,
          int64_t gate_block, const ffi::Tensor& state, const ffi::Tensor& out,
          const OptionalTensor& ends, const OptionalTensor& lengths, const OptionalTensor& slots,
          const OptionalTensor& resumed, bool resume) {
  const RgLruArgs args{.sequences = batch_of(ends, lengths, slots, resumed, resume),
                       .x = view_of("rg_lru: x", x),
                       .decay_param = view_of("rg_lru: decay_param", decay_param),
                       .gate_x = view_of("rg_lru: gate_x", gate_x),
                       .gate_a = view_of("rg_lru: gate_a", gate_a),
                       .gate_x_bias = view_of("rg_lru: gate_x_bias", gate_x_bias),
                       .gate_a_bias = view_of("rg_lru: gate_a_bias", gate_a_bias),
                       .gates = view_of("rg_lru: gates", gates),
                       .gates_bias = view_of("rg_lru: gates_bias", gates_bias),
                       .gate_block = gate_block,
                       .y = view_of("rg_lru: y", y),
                       .y_bias = view_of("rg_lru: y_bias", y_bias),
                       .state = view_of("rg_lru: state", state),
                       .out = view_of("rg_lru: the output", out)};
  Context& ctx = current_context(args.x.device);
  clear_padding(ctx, args.sequences, args.out);
  run_op(ctx, rg_lru_workspace_bytes(ctx, args),
         [&](Workspace workspace) { rg_lru(ctx, args, workspace); });
}

void convolve(const OptionalTensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
              const ffi::Tensor& state, const ffi::Tensor& out, const OptionalTensor& ends,
              const OptionalTensor& lengths, const OptionalTensor& slots,
              const OptionalTensor& resumed, bool resume) {
  const CausalConvArgs args{.sequences = batch_of(ends, lengths, slots, resumed, resume),
                            .x = view_of("causal_conv: x", x),
                            .weight = view_of("causal_conv: weight", weight),
                            .bias = view_of("causal_conv: bias", bias),
                            .state = view_of("causal_conv: state", state),
                            .out = view_of("causal_conv: the output", out)};
  Context& ctx = current_context(args.x.device);
  clear_padding(ctx, args.sequences, args.out);
  run_op(ctx, 0, [&](Workspace) { causal_conv(ctx, args); });
}

}  // namespace

QMILL_EXPORT(rg_lru, scan);
QMILL_EXPORT(causal_conv, convolve);

}  // namespace qmill::bindings
