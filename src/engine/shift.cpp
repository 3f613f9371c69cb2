#include "engine/shift.h"

#include <algorithm>
#include <vector>

#include "runtime/runtime.h"

namespace qmill::engine {
namespace {

/// Bounds the workspace. Tokens only move down, so no piece overwrites the sources of a later one.
constexpr int kPieceTokens = 2048;

}  // namespace

void shift_cache(Context& ctx, std::span<const Rope> ropes, std::span<const KvCache> caches,
                 const Sequence& sequence, int first, int count) {
  const int moved = sequence.length - first - count;
  if (moved == 0) return;
  std::vector<int32_t> indices;  // The sequence's slots, then the shifts.
  for (int token = 0; token < sequence.length; ++token) {
    indices.push_back(sequence.pages[token / kPageTokens] * kPageTokens + token % kPageTokens);
  }
  indices.insert(indices.end(), kPieceTokens, -count);
  const Buffer memory(ctx.device(), std::span(indices).size_bytes());
  const TensorView column = memory.view(DType::kI32, {std::ssize(indices), 1});
  const TensorView list = memory.view(DType::kI32, {std::ssize(indices)});
  const auto piece = [&](size_t layer, int done) {
    const int tokens = std::min(kPieceTokens, moved - done);
    return MoveCacheArgs{.cache = caches[layer],
                         .from = column.slice(0, first + count + done, tokens),
                         .to = list.slice(0, first + done, tokens),
                         .rope = ropes[layer],
                         .shifts = list.slice(0, sequence.length, tokens)};
  };

  const Buffer workspace(ctx.device(), move_cache_workspace_bytes(ctx, piece(0, 0)));
  copy_bytes(ctx, memory.data(), indices.data(), memory.bytes());
  for (size_t layer = 0; layer < caches.size(); ++layer) {
    for (int done = 0; done < moved; done += kPieceTokens) {
      move_cache(ctx, piece(layer, done), workspace.workspace());
    }
  }
  synchronize(ctx);
}

}  // namespace qmill::engine
