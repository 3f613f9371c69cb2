#include "qmill/context_parallel.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/dtype.h>

#include <algorithm>

#include "base/require.h"
#include "bindings/contexts.h"
#include "bindings/tensors.h"

namespace qmill::bindings {
namespace {

/// A tensor that must have the type of `x`. Bytes of any meaning are seen as u8.
TensorView view_like(const ffi::Tensor& x, std::string_view op, const char* argument,
                     const ffi::Tensor& tensor) {
  const ArgumentName name(op, argument);
  if (tensor.dtype() != x.dtype()) {
    fail(name, " is ", ffi::DLDataTypeToString(tensor.dtype()), ", and x is ",
         ffi::DLDataTypeToString(x.dtype()));
  }
  return x.dtype().bits == 8 ? view_of(name, tensor, DType::kU8) : view_of(name, tensor);
}

void exchange_heads(bool scatters, const ffi::Tensor& x, const ffi::Tensor& y,
                    const OptionalTensor& own, int rank) {
  const std::string_view op = scatters ? "scatter_heads" : "gather_heads";
  const HeadExchangeArgs args{view_like(x, op, "x", x), view_like(x, op, "out", y),
                              own.has_value() ? view_like(x, op, "own", *own) : TensorView{}, rank};
  Context& ctx = current_context(args.x.device);
  run_op(ctx, 0, [&](Workspace) { scatters ? scatter_heads(ctx, args) : gather_heads(ctx, args); });
}

void exchange_sequences(bool joins, const ffi::Tensor& x, const ffi::Tensor& y,
                        const ffi::Tensor& rows) {
  const std::string_view op = joins ? "join_sequences" : "cut_sequences";
  const SequenceExchangeArgs args{view_like(x, op, "x", x), view_like(x, op, "out", y),
                                  view_of({op, "rows"}, rows)};
  Context& ctx = current_context(args.x.device);
  run_op(ctx, 0, [&](Workspace) { joins ? join_sequences(ctx, args) : cut_sequences(ctx, args); });
}

ffi::Tensor make_piece_rows(const ffi::Array<int32_t>& lengths, int ranks) {
  const std::vector<int32_t> rows =
      piece_rows(std::vector<int32_t>(lengths.begin(), lengths.end()), ranks);
  ffi::Tensor tensor = allocate({ranks, std::ssize(rows) / ranks}, {kDLInt, 32, 1}, {kDLCPU, 0});
  std::ranges::copy(rows, static_cast<int32_t*>(tensor.data_ptr()));
  return tensor;
}

}  // namespace

QMILL_EXPORT(exchange_heads, exchange_heads);
QMILL_EXPORT(exchange_sequences, exchange_sequences);
QMILL_EXPORT(piece_rows, make_piece_rows);

}  // namespace qmill::bindings
