#include "engine/drafters/vocabulary.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <string>

#include "base/require.h"
#include "io/printable.h"
#include "io/tokenizer_files.h"

namespace qmill::engine {
namespace {

/// The sizes may differ by one part in so many.
constexpr int kPaddingDivisor = 100;

/// The ordinary tokens by their ids. A checkpoint without a tokenizer has none.
std::map<int32_t, std::string> ordinary_tokens(const io::Checkpoint& checkpoint) {
  if (checkpoint.container != io::Container::kGguf) return io::read_vocabulary(checkpoint.name);
  constexpr int64_t kOrdinaryType = 1;
  std::vector<std::string> texts = checkpoint.metadata.texts("tokenizer.ggml.tokens");
  const std::vector<int64_t> types = checkpoint.metadata.integers("tokenizer.ggml.token_type");
  std::map<int32_t, std::string> tokens;
  for (int32_t id = 0; id < std::ssize(texts); ++id) {
    if (id >= std::ssize(types) || types[id] == kOrdinaryType) tokens[id] = std::move(texts[id]);
  }
  return tokens;
}

}  // namespace

void require_same_vocabulary(const io::Checkpoint& target, int target_size,
                             const io::Checkpoint& draft, int draft_size) {
  const std::string refusal = concat(draft.name, " cannot draft for ", target.name, ": ");
  require(std::abs(target_size - draft_size) <= target_size / kPaddingDivisor, refusal,
          "its vocabulary has ", draft_size, " tokens, and the model's has ", target_size);
  const std::map<int32_t, std::string> wanted = ordinary_tokens(target);
  for (const auto& [id, text] : ordinary_tokens(draft)) {
    const auto other = wanted.find(id);
    if (other == wanted.end() || other->second == text) continue;
    fail(refusal, "token ", id, " of its vocabulary is \"", io::printable(text),
         "\", and the model's is \"", io::printable(other->second), "\"");
  }
}

}  // namespace qmill::engine
