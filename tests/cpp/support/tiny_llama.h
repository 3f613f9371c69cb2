// A small random Llama as a GGUF file, with its logits in float64.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "qmill/weight.h"
#include "support/model_files.h"

namespace qmill::test {

using Rows = std::vector<std::vector<double>>;

struct TinyLlama {
  static constexpr uint32_t kLayers = 2;
  static constexpr uint32_t kHidden = 256;
  static constexpr uint32_t kFeedForward = 512;
  static constexpr uint32_t kHeads = 4;
  static constexpr uint32_t kKvHeads = 2;
  static constexpr uint32_t kHeadDim = 64;
  static constexpr uint32_t kVocab = 203;
  static constexpr uint32_t kContext = 300;

  /// `format_of` is given each matrix's name.
  explicit TinyLlama(const std::function<Format(const std::string&)>& format_of);

  /// A row for each token, from the tensors that `file` holds now.
  Rows logits(std::span<const int32_t> ids) const;

  GgufFile file;
};

}  // namespace qmill::test
