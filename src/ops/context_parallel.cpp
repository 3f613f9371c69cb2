#include "qmill/context_parallel.h"

#include <algorithm>
#include <limits>
#include <string_view>

#include "base/integer.h"
#include "base/require.h"
#include "ops/checks.h"
#include "qmill/unfused.h"

namespace qmill {
namespace {

constexpr int64_t kAny = Checks::kAny;

enum class Slabs : uint8_t { kInY, kInX };

TensorView as_bytes(TensorView view) {
  const auto bytes = static_cast<int64_t>(size_of(view.dtype));
  const int last = view.rank - 1;
  for (int axis = 0; axis < last; ++axis) view.strides[axis] *= bytes;
  view.shape[last] *= bytes;
  view.strides[last] = 1;
  view.dtype = DType::kU8;
  return view;
}

/// Every INT8 code survives `convert`, whereas a float that is NaN may lose its payload.
void copy(Context& ctx, const TensorView& x, const TensorView& y, const TensorView& rows = {}) {
  convert(ctx, {.x = as_bytes(x), .y = as_bytes(y), .rows = rows});
}

/// `count` entries along a new leading axis, of which the first is `view`.
TensorView repeated(TensorView view, int64_t count, int64_t stride) {
  std::shift_right(view.shape.begin(), view.shape.end(), 1);
  std::shift_right(view.strides.begin(), view.strides.end(), 1);
  ++view.rank;
  view.shape[0] = count;
  view.strides[0] = stride;
  return view;
}

/// The heads that each rank has, or 0 if there is no even way to hand them out.
int64_t share_of(int64_t heads, int64_t ranks, bool may_repeat) {
  if (ranks == 0) return 0;
  if (heads % ranks == 0) return heads / ranks;
  return may_repeat && ranks % heads == 0 ? 1 : 0;
}

void check_head_exchange(std::string_view op, const Context& ctx, const HeadExchangeArgs& args,
                         Slabs side) {
  const Checks checks(op, ctx);
  const bool scatters = side == Slabs::kInY;
  const DType type = args.x.dtype;
  const TensorView& whole = scatters ? args.x : args.y;
  const TensorView& slabs = scatters ? args.y : args.x;
  require(whole.rank == 3 && slabs.rank == 4, op, ": x is ", args.x, " and y is ", args.y, ", and ",
          scatters ? "x" : "y", " must have 3 axes and the other 4");
  const int64_t tokens = whole.shape[0];
  const int64_t heads = whole.shape[1];
  const int64_t dim = whole.shape[2];
  const int64_t ranks = slabs.shape[0];
  const int64_t share = share_of(heads, ranks, scatters);
  require(share > 0, op, ": cannot split ", heads, " heads over ", ranks, " ranks");
  require(args.rank >= 0 && args.rank < ranks, op, ": rank is ", args.rank, ", and there are ",
          ranks);
  if (scatters) {
    checks.tensor("x", args.x, {type}, {tokens, heads, dim});
    checks.output("y", args.y, {type}, {ranks, tokens, share, dim});
  } else {
    checks.tensor("x", args.x, {type}, {ranks, tokens, share, dim});
    checks.output("y", args.y, {type}, {tokens, heads, dim});
  }
  checks.apart({"y", args.y}, {{"x", args.x}});
  if (!args.own.present()) return;
  if (scatters) {
    checks.output("own", args.own, {type}, {tokens, share, dim});
    const TensorView before = slabs.slice(0, 0, args.rank);
    const TensorView after = slabs.slice(0, args.rank + 1, ranks - args.rank - 1);
    checks.apart({"own", args.own},
                 {{"x", args.x}, {"another rank's slab", before}, {"another rank's slab", after}});
  } else {
    checks.tensor("own", args.own, {type}, {tokens, share, dim});
    checks.apart({"y", args.y}, {{"own", args.own}});
  }
}

void exchange_heads(std::string_view op, Context& ctx, const HeadExchangeArgs& args, Slabs side) {
  check_head_exchange(op, ctx, args, side);
  const bool scatters = side == Slabs::kInY;
  const TensorView& whole = scatters ? args.x : args.y;
  const TensorView& slabs = scatters ? args.y : args.x;
  const int64_t ranks = slabs.shape[0];
  const int64_t share = slabs.shape[2];
  const int64_t sharers = ranks * share / whole.shape[1];

  // `part` has the slabs from `first` on. Ranks that share a head take one copy for each head.
  const auto exchange = [&](const TensorView& part, int64_t first) {
    const int64_t end = first + part.shape[0];
    for (int64_t rank = first; rank < end;) {
      const int64_t count =
          (sharers == 1 ? end : std::min(end, round_up(rank + 1, sharers))) - rank;
      const TensorView heads = repeated(whole.slice(1, rank / sharers * share, share), count,
                                        sharers == 1 ? share * whole.strides[1] : 0);
      const TensorView run = part.slice(0, rank - first, count);
      copy(ctx, scatters ? heads : run, scatters ? run : heads);
      rank += count;
    }
  };
  if (!args.own.present()) return exchange(slabs, 0);
  const int64_t next = args.rank + 1;
  exchange(repeated(args.own, 1, 0), args.rank);
  exchange(slabs.slice(0, 0, args.rank), 0);
  exchange(slabs.slice(0, next, ranks - next), next);
}

void exchange_sequences(std::string_view op, Context& ctx, const SequenceExchangeArgs& args,
                        Slabs side) {
  const Checks checks(op, ctx);
  const auto& [x, y, rows] = args;
  checks.tensor("rows", rows, {DType::kI32}, {kAny, kAny});
  if (side == Slabs::kInX) {
    checks.tensor("x", x, {x.dtype}, {rows.shape[0], rows.shape[1], kAny, kAny});
    checks.output("y", y, {x.dtype}, {kAny, x.shape[2], x.shape[3]});
  } else {
    checks.tensor("x", x, {x.dtype}, {kAny, kAny, kAny});
    checks.output("y", y, {x.dtype}, {rows.shape[0], rows.shape[1], x.shape[1], x.shape[2]});
  }
  checks.apart({"y", y}, {{"x", x}});
  copy(ctx, x, y, rows);
}

}  // namespace

void scatter_heads(Context& ctx, const HeadExchangeArgs& args) {
  exchange_heads("scatter_heads", ctx, args, Slabs::kInY);
}

void gather_heads(Context& ctx, const HeadExchangeArgs& args) {
  exchange_heads("gather_heads", ctx, args, Slabs::kInX);
}

void join_sequences(Context& ctx, const SequenceExchangeArgs& args) {
  exchange_sequences("join_sequences", ctx, args, Slabs::kInX);
}

void cut_sequences(Context& ctx, const SequenceExchangeArgs& args) {
  exchange_sequences("cut_sequences", ctx, args, Slabs::kInY);
}

std::vector<int32_t> piece_rows(std::span<const int32_t> lengths, int ranks) {
  require(ranks > 0, "piece_rows: ranks is ", ranks, ", and must be positive");
  int64_t tokens = 0;
  for (const int64_t length : lengths) {
    require(length >= 0, "piece_rows: a sequence has the length ", length);
    tokens += ceil_div(length, ranks);
  }
  require(tokens <= std::numeric_limits<int32_t>::max() / ranks, "piece_rows: ", ranks,
          " ranks of ", tokens, " tokens are more than 32-bit rows can number");

  std::vector<int32_t> rows(ranks * tokens, -1);
  int32_t row = 0;
  int64_t first_token = 0;
  for (const int64_t length : lengths) {
    const int64_t piece = ceil_div(length, ranks);
    for (int64_t i = 0; i < length; ++i) rows[i / piece * tokens + first_token + i % piece] = row++;
    first_token += piece;
  }
  return rows;
}

}  // namespace qmill
