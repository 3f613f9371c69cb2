// With a cache, a first pass prepares each token. Then each task takes four queries of a KV head
// over their keys, a chunk at a time.

#include "cpu/attention/attention.h"

#include <cmath>
#include <span>

#include "base/require.h"
#include "cpu/attention/heads.h"
#include "cpu/attention/kernels.h"
#include "cpu/attention/prepare.h"
#include "plan/attention/tiles.h"

namespace qmill::cpu {
namespace {

constexpr size_t kRows = QueryRows::kRows;

const AttentionKernels& kernels_for([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa >= Isa::kAvx2) return kAvx2Attention;
#endif
  return kPortableAttention;
}

size_t width_of(const attn::HeadRows& rows) { return round_up(rows.dim, 8); }

/// A thread's queries, their outputs and a chunk of converted keys or values, in whole cache lines.
size_t scratch_floats(const attn::Problem& problem) {
  return (2 * kRows + kChunkKeys) * std::max(width_of(problem.keys), width_of(problem.values));
}

class TileTask {
 public:
  TileTask(const attn::Problem& problem, const attn::QueryTiling& tiling,
           const attn::QueryTile& tile, const AttentionKernels& kernels, float* scratch)
      : p_(problem),
        tiling_(tiling),
        tile_(tile),
        kernels_(kernels),
        queries_(scratch, kRows * width_of(problem.keys)),
        out_(queries_.data() + queries_.size(), kRows * width_of(problem.values)),
        converted_(out_.data() + out_.size()),
        rows_{.queries = queries_.data(), .out = out_.data()} {}

  void run() {
    const int outer = tile_.sequence.queries.outer;
    std::ranges::fill(queries_, 0.0F);
    std::ranges::fill(out_, 0.0F);
    for (int r = 0; r < tiling_.rows(tile_); ++r) {
      const attn::Query query = tiling_.query(tile_, r);
      load_head(p_.queries, outer, query.token, query.head,
                queries_.subspan(r * width_of(p_.keys)));
    }
    const attn::KeyWalk<kChunkKeys> walk(p_.visibility, tile_);
    for (int chunk = 0;; ++chunk) {
      chunk = walk.skip_hidden(p_.visibility, tile_, chunk);
      const int start = walk.start(chunk);
      if (start < 0) break;
      attend(start, walk.sees_all(p_.visibility, tile_, start));
    }
    for (int r = 0; r < tiling_.rows(tile_); ++r) {
      const attn::Query query = tiling_.query(tile_, r);
      const float factor =
          p_.finish(outer, query.token, query.head, rows_.max[r], rows_.sum[r], true);
      const std::span out = out_.subspan(r * width_of(p_.values), p_.out.dim);
      for (float& value : out) value *= factor;
      store_head(out, p_.out, outer, query.token, query.head);
    }
  }

 private:
  void attend(int start, bool sees_all) {
    const int end = p_.visibility.end(tile_.last_position(), tile_.sequence.keys.tokens);
    const int count = std::min(kChunkKeys, end - start);
    const Chunk keys = fetch(p_.keys, start, count);
    kernels_.of(keys.type).score(keys, p_.scoring.plain ? p_.scoring.log2_scale : 1, rows_);
    if (!p_.scoring.plain || !sees_all) adjust(start, count);
    const Chunk values = fetch(p_.values, start, count);
    kernels_.of(values.type).accumulate(values, rows_);
  }

  /// The heads in place if the loops can read them so, and else as f32.
  Chunk fetch(const attn::HeadRows& source, int start, int count) const {
    const int outer = p_.batch.key_outer(tile_.sequence, start);
    const int token = p_.batch.key_token(start);
    if (!source.quantized() && source.dim % 8 == 0) {
      return {source.row(outer, token, tile_.kv_head), source.token_stride, source.dim, count,
              source.type};
    }
    const size_t width = width_of(source);
    for (int key = 0; key < count; ++key) {
      const std::span row(converted_ + key * width, width);
      load_head(source, outer, token + key, tile_.kv_head, row);
      std::ranges::fill(row.subspan(source.dim), 0.0F);
    }
    return {reinterpret_cast<const std::byte*>(converted_),
            static_cast<int64_t>(width * sizeof(float)), static_cast<int>(width), count,
            DType::kF32};
  }

  void adjust(int start, int count) {
    for (int r = 0; r < tiling_.rows(tile_); ++r) {
      const attn::Query query = tiling_.query(tile_, r);
      const auto visible = p_.visibility.bits<uint64_t>(query, start);
      for (int key = 0; key < count; ++key) {
        float& score = rows_.score(key, r);
        if ((visible >> key & 1) == 0) {
          score = -INFINITY;
        } else if (!p_.scoring.plain) {
          score = p_.scoring.exponent(query, start + key, score);
        }
      }
    }
  }

  const attn::Problem& p_;
  const attn::QueryTiling& tiling_;
  const attn::QueryTile& tile_;
  const AttentionKernels& kernels_;
  std::span<float> queries_;
  std::span<float> out_;
  float* converted_;
  QueryRows rows_;
};

}  // namespace

size_t attention_workspace_bytes(const ThreadPool& pool, const attn::Problem& problem) {
  const attn::HeadRows& queries = problem.queries;
  const size_t prepared =
      problem.prepares ? size_t{1} * queries.tokens * queries.heads * queries.dim : 0;
  return sizeof(float) * (pool.size() * scratch_floats(problem) + prepared);
}

std::string describe_attention(const ThreadPool& pool) {
  return concat(kernels_for(best_isa()).name, " on ", pool.size(), " threads");
}

void attention(ThreadPool& pool, attn::Problem problem, const attn::Preparation& preparation,
               Workspace workspace, Isa isa) {
  const auto tiling = attn::QueryTiling::of(problem, kRows, problem.out.dim);
  const auto scratch = [&](int thread) {
    return static_cast<float*>(workspace.data) + thread * scratch_floats(problem);
  };
  if (problem.prepares) {
    const auto pass = attn::RowPass::before_attention(problem, preparation, scratch(pool.size()),
                                                      DType::kF32, problem.queries.dim);
    prepare_rows(pool, pass);
    problem.queries = pass.prepared;
  }
  pool.run(tiling.slots(), [&](int64_t slot, int thread) {
    const attn::QueryTile tile = tiling.tile(problem, static_cast<unsigned>(slot));
    if (tile.tokens > 0) TileTask(problem, tiling, tile, kernels_for(isa), scratch(thread)).run();
  });
}

}  // namespace qmill::cpu
