// A small random Llama as a GGUF file, with its logits in float64.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "qmill/kv_cache.h"
#include "qmill/weight.h"
#include "support/model_files.h"

namespace qmill::test {

using Rows = std::vector<std::vector<double>>;

struct TinyLlama {
  static constexpr uint32_t kHidden = 256;
  static constexpr uint32_t kFeedForward = 512;
  static constexpr uint32_t kHeads = 4;
  static constexpr uint32_t kKvHeads = 2;
  static constexpr uint32_t kHeadDim = 64;
  static constexpr uint32_t kVocab = 203;
  static constexpr uint32_t kContext = 300;

  /// `format_of` is given each matrix's name.
  explicit TinyLlama(const std::function<Format(const std::string&)>& format_of,
                     uint32_t layers = 2);

  /// A row for each token, from the tensors that `file` holds now. Keys and values are rounded
  /// as a quantized `cache` rounds them.
  Rows logits(std::span<const int32_t> ids, KvType cache = KvType::kF16) const;

  /// Turns the last layer into a multi-token prediction layer, in the form of Qwen3.5's.
  void make_mtp_layer();
  /// That layer's logits after `ids`, and after each of `drafts`. `residual` is the trunk's last,
  /// for all of `ids` but the last.
  Rows mtp_logits(std::vector<int32_t> ids, const Rows& residual,
                  std::span<const int32_t> drafts) const;

  uint32_t layer_count;
  GgufFile file;
};

}  // namespace qmill::test
