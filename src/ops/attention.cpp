#include "qmill/attention.h"

#include <cmath>

#include "base/require.h"
#include "ops/attention_call.h"

namespace qmill {
namespace {

constexpr const char* kOp = "attention";
constexpr int64_t kAny = Checks::kAny;

/// The leading axes of the queries' tensors, or of the keys'.
struct TokenAxes {
  bool ragged;
  int64_t sequences;
  int64_t tokens;

  /// Calls `check(shape)` with these axes followed by `inner`.
  template <class Check, class... Extents>
  void with(Check check, Extents... inner) const {
    ragged ? check({tokens, inner...}) : check({sequences, tokens, inner...});
  }
  int64_t longest() const { return ragged ? kAny : tokens; }
};

using Shape = std::initializer_list<int64_t>;

/// Checks q or k, and its bounds. `side` is "query" or "key".
TokenAxes check_side(const Checks& checks, const char* name, const TensorView& view,
                     std::initializer_list<DType> types, const std::string& side,
                     const SequenceBounds& bounds) {
  TokenAxes axes{bounds.starts.present(), kAny, kAny};
  axes.with([&](Shape shape) { checks.tensor(name, view, types, shape); }, kAny, kAny);
  axes.tokens = view.shape[view.rank - 3];
  axes.sequences = view.shape[0];
  if (axes.ragged) {
    require(!bounds.lengths.present(), kOp, ": give ", side, "_lengths or ", side,
            "_starts, not both");
    checks.tensor(side + "_starts", bounds.starts, {DType::kI32}, {kAny});
    axes.sequences = bounds.starts.shape[0] - 1;
    require(axes.sequences >= 0, kOp, ": ", side,
            "_starts is empty, and needs one entry more than there are sequences");
  } else if (bounds.lengths.present()) {
    checks.tensor(side + "_lengths", bounds.lengths, {DType::kI32}, {axes.sequences});
  }
  const int64_t heads = view.shape[view.rank - 2];
  const int64_t dim = view.shape[view.rank - 1];
  require(heads > 0 && dim > 0, kOp, ": ", name, " is ", view,
          ", and must have heads and channels");
  check_count(kOp, "tokens", axes.tokens);
  check_count(kOp, "sequences", axes.sequences);
  check_count(kOp, "heads", heads);
  check_count(kOp, "heads in the batch", axes.sequences * heads);
  check_count(kOp, "channels", dim);
  return axes;
}

/// The keys and values, in tensors or in a cache.
struct Memory {
  int64_t sequences;
  int64_t longest;
  int64_t heads;
  int64_t key_dim;
  int64_t value_dim;
};

Memory check_tensors(const AttentionArgs& args, const Checks& checks) {
  require(!args.cache.keys.data.present(), kOp, ": a cache needs a page_table");
  const TokenAxes keys = check_side(checks, "k", args.k, {args.q.dtype}, "key", args.keys);
  const int64_t heads = args.k.shape[args.k.rank - 2];
  keys.with([&](Shape shape) { checks.tensor("v", args.v, {args.q.dtype}, shape); }, heads, kAny);
  const int64_t value_dim = args.v.shape[args.v.rank - 1];
  require(value_dim > 0, kOp, ": v is ", args.v, ", and must have channels");
  check_count(kOp, "channels", value_dim);
  return {keys.sequences, keys.longest(), heads, args.k.shape[args.k.rank - 1], value_dim};
}

Memory check_pages(const AttentionArgs& args, const Checks& checks) {
  const KvCache& cache = args.cache;
  require(!args.k.present() && !args.v.present() && !args.keys.starts.present(), kOp,
          ": with a cache, give neither k, v nor key_starts");
  check_cache(kOp, checks, cache);
  checks.tensor("key_lengths", args.keys.lengths, {DType::kI32}, {kAny});
  check_page_table(kOp, checks, args.page_table, args.keys.lengths.shape[0]);
  const DType type = is_quantized(cache.keys.type) ? DType::kBF16 : cache.keys.data.dtype;
  require(args.q.dtype == type || !args.q.device.is_cuda(), kOp, ": q is ", args.q,
          ", and this cache takes ", type, " on a GPU");
  return {args.keys.lengths.shape[0], kAny, cache.keys.data.shape[1], cache.head_dim,
          cache.head_dim};
}

void check_outputs_apart(const AttentionArgs& args, const Checks& checks) {
  const Checks::Named out{"out", args.out}, log_sum_exp{"log_sum_exp", args.log_sum_exp};
  checks.apart(out, {log_sum_exp});
  for (const Checks::Named& output : {out, log_sum_exp}) {
    checks.apart(output, {{"q", args.q},
                          {"k", args.k},
                          {"v", args.v},
                          {"bias", args.scores.bias},
                          {"cache.keys", args.cache.keys.data},
                          {"cache.values", args.cache.values.data}});
  }
}

AttentionCall checked(const AttentionArgs& args, const Checks& checks) {
  const TokenAxes queries = check_side(checks, "q", args.q, kFloatTypes, "query", args.queries);
  const Memory keys =
      args.page_table.present() ? check_pages(args, checks) : check_tensors(args, checks);
  require(queries.sequences == keys.sequences, kOp, ": the queries are of ", queries.sequences,
          " sequences, and the keys of ", keys.sequences);
  const int64_t heads = args.q.shape[args.q.rank - 2];
  require(args.q.shape[args.q.rank - 1] == keys.key_dim, kOp, ": q is ", args.q,
          ", and the keys have ", keys.key_dim, " channels");
  require(heads % keys.heads == 0, kOp, ": q has ", heads, " heads, which is no multiple of k's ",
          keys.heads);

  queries.with([&](Shape shape) { checks.output("out", args.out, kFloatTypes, shape); }, heads,
               keys.value_dim);
  if (args.log_sum_exp.present()) {
    queries.with(
        [&](Shape shape) { checks.output("log_sum_exp", args.log_sum_exp, {DType::kF32}, shape); },
        heads);
  }

  const ScoreShape shape{queries.sequences, heads, queries.longest(), keys.longest};
  check_mask(kOp, checks, args.mask, args.causal, shape);
  check_scores(kOp, checks, args.scores, shape);
  check_outputs_apart(args, checks);
  return {kOp, attn::Problem::of(args), {}, args.path};
}

}  // namespace

size_t attention_workspace_bytes(const Context& ctx, const AttentionArgs& args) {
  return checked(args, Checks(kOp, ctx, Checks::Scope::kShapes)).workspace_bytes(ctx);
}

std::string describe_attention(const Context& ctx, const AttentionArgs& args) {
  return checked(args, Checks(kOp, ctx, Checks::Scope::kShapes)).describe(ctx);
}

void attention(Context& ctx, const AttentionArgs& args, Workspace workspace) {
  checked(args, Checks(kOp, ctx)).run(ctx, workspace);
}

std::vector<int32_t> t5_buckets(int buckets, int max_distance, bool bidirectional) {
  const int side = bidirectional ? buckets / 2 : buckets;
  const int exact = side / 2;
  require(exact >= 1, "t5_buckets: there are ", buckets, " buckets, and at least ",
          bidirectional ? 4 : 2, " are needed");
  require(max_distance > exact && max_distance < attn::kMaxCount / 2,
          "t5_buckets: max_distance is ", max_distance, ", and must lie between ", exact, " and ",
          attn::kMaxCount / 2);
  const double per_log = (side - exact) / std::log(static_cast<double>(max_distance) / exact);
  const auto bucket_of = [&](int distance) {
    if (distance < exact) return distance;
    // The margin keeps a quotient that is whole on paper from falling just below.
    const double steps = per_log * std::log(static_cast<double>(distance) / exact) + 1e-9;
    return std::min(side - 1, exact + static_cast<int>(steps));
  };
  std::vector<int32_t> found;
  for (int offset = -max_distance; offset <= max_distance; ++offset) {
    if (offset <= 0) {
      found.push_back(bucket_of(-offset));
    } else {
      found.push_back(bidirectional ? side + bucket_of(offset) : 0);
    }
  }
  return found;
}

}  // namespace qmill
