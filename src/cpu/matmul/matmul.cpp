// Y = X W^T in two parallel steps: bring a batch of tokens into the form that the kernels read,
// then multiply tiles of those tokens by chunks of panels. One thread computes an output from start
// to end, so its bits depend neither on the number of threads nor on the other tokens.
#include "cpu/matmul/matmul.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "base/integer.h"
#include "base/require.h"
#include "cpu/float_rows.h"
#include "cpu/matmul/kernels.h"
#include "cpu/weights/weights.h"
#include "formats/list.h"

namespace qmill::cpu {
namespace {

constexpr int64_t kTileTokens = TokenTile::kMaxTokens;
/// A task's weights: enough to outweigh claiming it, and few enough that threads end together.
constexpr size_t kMinChunkBytes = 16 << 10;
constexpr size_t kMaxChunkBytes = 256 << 10;
constexpr int kTasksPerThread = 8;

bool needs_runs(const MatmulArgs& args) {
  return std::ranges::any_of(args.weights,
                             [](const Weight& weight) { return has_blocks(weight.format); });
}

/// The workspace: a batch's activations in fp32, and then as runs if a weight needs those.
struct Scratch {
  explicit Scratch(const MatmulArgs& args)
      : tokens(std::min(args.x.shape[0], kBatchTokens)),
        runs_per_token(needs_runs(args) ? args.weights[0].cols / Run::kValues : 0),
        runs_offset(tokens * args.weights[0].cols * sizeof(float)) {}

  size_t bytes() const { return runs_offset + tokens * runs_per_token * sizeof(Run); }

  int64_t tokens;
  int64_t runs_per_token;
  size_t runs_offset;
};

/// The weights' panels, cut into the chunks that tasks take.
class Chunks {
 public:
  struct Chunk {
    PanelKernel kernel;
    const std::byte* panels;
    size_t panel_bytes;
    int64_t first_row;  ///< Counted over all the weights.
    int64_t rows;
  };

  /// The tasks cover `copies` weights of each shape.
  Chunks(std::span<const Weight> weights, const MatmulKernels& kernels, int threads,
         int copies = 1) {
    size_t total_bytes = 0;
    for (const Weight& weight : weights) total_bytes += copies * cpu::packed_bytes(weight);
    const size_t chunk_bytes =
        std::clamp(total_bytes / (threads * kTasksPerThread), kMinChunkBytes, kMaxChunkBytes);
    int64_t first_row = 0;
    for (size_t i = 0; i < weights.size(); ++i) {
      const Weight& weight = weights[i];
      Part& part = parts_[i];
      part.whole = {kernels.panel_kernel(weight.format), static_cast<const std::byte*>(weight.data),
                    panel_bytes(weight), first_row, weight.rows};
      part.panels = static_cast<int64_t>(ceil_div(chunk_bytes, part.whole.panel_bytes));
      part.chunks = ceil_div(weight.rows, part.panels * kPanelRows);
      first_row += weight.rows;
      size_ += part.chunks;
    }
  }

  int64_t size() const { return size_; }

  Chunk operator[](int64_t index) const {
    const Part* part = parts_.data();
    for (; index >= part->chunks; ++part) index -= part->chunks;
    const int64_t rows = part->panels * kPanelRows;
    Chunk chunk = part->whole;
    chunk.panels += index * part->panels * chunk.panel_bytes;
    chunk.first_row += index * rows;
    chunk.rows = std::min(rows, chunk.rows - index * rows);
    return chunk;
  }

 private:
  struct Part {
    Chunk whole;
    int64_t panels;  ///< In each chunk.
    int64_t chunks;
  };

  std::array<Part, MatmulArgs::kMaxWeights> parts_{};
  int64_t size_ = 0;
};

/// Works in double, where no square of an fp32 number overflows or vanishes.
double sum_of_squares(std::span<const float> row) {
  std::array<double, 8> squares{};  // Independent sums, which the compiler makes vectors of.
  size_t i = 0;
  for (; i + squares.size() <= row.size(); i += squares.size()) {
    for (size_t j = 0; j < squares.size(); ++j) squares[j] += double{row[i + j]} * row[i + j];
  }
  double total = 0;
  for (; i < row.size(); ++i) total += double{row[i]} * row[i];
  for (const double sum : squares) total += sum;
  return total;
}

void apply_norm(std::span<float> row, const float* weight, double variance) {
  const double scale = variance == 0 ? 0 : 1 / std::sqrt(variance);
  for (size_t i = 0; i < row.size(); ++i) row[i] = static_cast<float>(row[i] * scale) * weight[i];
}

void normalize(std::span<float> row, const float* weight, float eps) {
  apply_norm(row, weight, sum_of_squares(row) / static_cast<double>(row.size()) + eps);
}

/// Finishes and stores a token's sums for `count` rows from `first_row`.
void store_outputs(const MatmulKernels& kernels, const MatmulArgs& args, const TokenPlace& token,
                   int64_t first_row, StripRows& sums, int64_t count) {
  std::span z = std::span<float>(sums).first(count);
  if (args.bias.present()) {
    const float* bias = static_cast<const float*>(args.bias.data) + token.bias + first_row;
    for (size_t i = 0; i < z.size(); ++i) z[i] += bias[i];
  }
  int64_t column = first_row;
  if (args.gate != Activation::kNone) {
    kernels.gate(args.gate, sums);
    z = z.first(z.size() / 2);
    column /= 2;
  }
  const int64_t offset = token.y + column;
  if (args.accumulate) {
    StripRows old;
    load_floats(args.y, offset, std::span(old).first(z.size()));
    for (size_t i = 0; i < z.size(); ++i) z[i] += old[i];
  }
  store_floats(z, args.y, offset);
}

/// The product for up to `kBatchTokens` tokens, cut into tiles of tokens with the same weights.
class Batch {
 public:
  Batch(const MatmulArgs& args, std::span<const TokenPlace> tokens, Workspace workspace)
      : args_(args),
        tokens_(tokens),
        scratch_(args),
        cols_(args.weights[0].cols),
        values_(static_cast<float*>(workspace.data)),
        runs_(reinterpret_cast<Run*>(static_cast<std::byte*>(workspace.data) +
                                     scratch_.runs_offset)) {
    for (int token = 0; token < std::ssize(tokens); ++token) {
      const bool new_weights =
          token == 0 || tokens[token].weight_bytes != tokens[token - 1].weight_bytes;
      if (new_weights) ++copies_;
      if (new_weights || token - starts_[tiles_ - 1] == kTileTokens) ++tiles_;
      starts_[tiles_] = token + 1;
      tile_of_[token] = tiles_ - 1;
    }
  }

  int tiles() const { return tiles_; }
  /// How many different weights of each shape its tokens have.
  int copies() const { return copies_; }

  void prepare(const MatmulKernels& kernels, int64_t token) const {
    const int64_t runs_per_token = scratch_.runs_per_token;
    const int64_t first = starts_[tile_of_[token]];
    const int64_t stride = tile_at(tile_of_[token]).tokens;
    const int64_t first_run = first * runs_per_token + (token - first);
    const int64_t offset = tokens_[token].x;
    if (args_.x.dtype == DType::kU8) {
      const auto* given =
          reinterpret_cast<const Run*>(static_cast<const std::byte*>(args_.x.data) + offset);
      for (int64_t i = 0; i < runs_per_token; ++i) runs_[first_run + i * stride] = given[i];
      return;
    }
    const std::span row(values_ + token * cols_, cols_);
    load_floats(args_.x, offset, row);
    if (args_.norm_weight.present())
      normalize(row, static_cast<const float*>(args_.norm_weight.data), args_.norm_eps);
    if (runs_per_token > 0) kernels.quantize(row.data(), runs_per_token, runs_ + first_run, stride);
  }

  void multiply(const MatmulKernels& kernels, const Chunks::Chunk& chunk,
                int64_t tile_index) const {
    const TokenTile tile = tile_at(tile_index);
    const std::span tokens = tokens_.subspan(starts_[tile_index], tile.tokens);
    const std::byte* panel = chunk.panels + tokens[0].weight_bytes;
    std::array<std::array<PerRow<float>, kTileTokens>, kStripRows / kPanelRows> sums;
    for (int64_t row = 0; row < chunk.rows; row += kStripRows) {
      const int64_t rows = std::min<int64_t>(kStripRows, chunk.rows - row);
      const int64_t panels = ceil_div(rows, kPanelRows);
      for (int64_t i = 0; i < panels; ++i, panel += chunk.panel_bytes)
        chunk.kernel(panel, tile, sums[i].data());
      for (int t = 0; t < tile.tokens; ++t) {
        StripRows strip{};
        for (int64_t i = 0; i < panels; ++i) std::ranges::copy(sums[i][t], &strip[i * kPanelRows]);
        store_outputs(kernels, args_, tokens[t], chunk.first_row + row, strip, rows);
      }
    }
  }

 private:
  TokenTile tile_at(int64_t index) const {
    const int first = starts_[index];
    return {starts_[index + 1] - first, cols_, values_ + first * cols_,
            runs_ + first * scratch_.runs_per_token};
  }

  const MatmulArgs& args_;
  std::span<const TokenPlace> tokens_;
  Scratch scratch_;
  int64_t cols_;
  float* values_;
  Run* runs_;
  int tiles_ = 0;
  int copies_ = 0;
  std::array<int, kBatchTokens + 1> starts_{};  ///< Each tile's first token, and then the end.
  std::array<int, kBatchTokens> tile_of_{};
};

}  // namespace

size_t matmul_workspace_bytes(const MatmulArgs& args) { return Scratch(args).bytes(); }

std::string describe_matmul(const ThreadPool& pool, const MatmulArgs& args) {
  const MatmulKernels& kernels = matmul_kernels(best_isa());
  return concat(kernels.name, ", ", needs_runs(args) ? "8-bit" : "fp32", " activations, ",
                Chunks(args.weights, kernels, pool.size()).size(), " row chunks x ",
                ceil_div(args.x.shape[0], kTileTokens), " token tiles on ", pool.size(),
                " threads");
}

void matmul_batch(ThreadPool& pool, const MatmulArgs& args, std::span<const TokenPlace> tokens,
                  Workspace workspace, Isa isa) {
  const MatmulKernels& kernels = matmul_kernels(isa);
  const Batch batch(args, tokens, workspace);
  const Chunks chunks(args.weights, kernels, pool.size(), batch.copies());
  pool.run(std::ssize(tokens), [&](int64_t token, int) { batch.prepare(kernels, token); });
  // The tiles of a chunk follow each other, so its weights come from memory once.
  pool.run(chunks.size() * batch.tiles(), [&](int64_t task, int) {
    batch.multiply(kernels, chunks[task / batch.tiles()], task % batch.tiles());
  });
}

void matmul(ThreadPool& pool, const MatmulArgs& args, Workspace workspace, Isa isa) {
  const int64_t bias_stride = args.bias.rank == 2 ? args.bias.strides[0] : 0;
  std::array<TokenPlace, kBatchTokens> tokens;
  for (int64_t first = 0; first < args.x.shape[0]; first += kBatchTokens) {
    const int64_t count = std::min(kBatchTokens, args.x.shape[0] - first);
    for (int64_t t = first; t < first + count; ++t)
      tokens[t - first] = {t * args.x.strides[0], t * args.y.strides[0], t * bias_stride};
    matmul_batch(pool, args, std::span(tokens).first(count), workspace, isa);
  }
}

int64_t quantized_row_bytes(int64_t cols) { return cols / Run::kValues * int64_t{sizeof(Run)}; }

void quantize_activations(ThreadPool& pool, const QuantizeActivationsArgs& args) {
  const MatmulKernels& kernels = matmul_kernels(best_isa());
  const int64_t cols = args.x.shape[1];
  const auto* weights = static_cast<const float*>(args.norm_weight.data);
  pool.run(args.x.shape[0], [&](int64_t token, int) {
    std::array<float, Run::kValues> run;
    const auto load = [&](int64_t column) {
      load_floats(args.x, token * args.x.strides[0] + column, run);
    };
    double squares = 0;
    for (int64_t column = 0; args.norm_weight.present() && column < cols; column += Run::kValues) {
      load(column);
      squares += sum_of_squares(run);
    }
    auto* out = reinterpret_cast<Run*>(static_cast<std::byte*>(args.out.data) +
                                       token * args.out.strides[0]);
    for (int64_t column = 0; column < cols; column += Run::kValues) {
      load(column);
      if (args.norm_weight.present())
        apply_norm(run, weights + column, squares / static_cast<double>(cols) + args.norm_eps);
      kernels.quantize(run.data(), 1, out++, 1);
    }
  });
}

}  // namespace qmill::cpu
