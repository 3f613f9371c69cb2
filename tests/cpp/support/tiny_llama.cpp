#include "support/tiny_llama.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <ranges>

#include "base/require.h"
#include "support/kv_pages.h"
#include "support/random.h"
#include "support/reference_decode.h"

namespace qmill::test {
namespace {

constexpr float kEps = 1e-5F;
constexpr float kRopeBase = 5000;
constexpr size_t kHeadDim = TinyLlama::kHeadDim;

double dot(const double* a, const double* b, size_t length) {
  return std::transform_reduce(a, a + length, b, 0.0);
}

Rows times(const Rows& x, const std::vector<double>& weight) {
  Rows y(x.size());
  for (size_t t = 0; t < x.size(); ++t) {
    for (size_t row = 0; row < weight.size(); row += x[t].size()) {
      y[t].push_back(dot(x[t].data(), &weight[row], x[t].size()));
    }
  }
  return y;
}

Rows normalized(Rows x, const std::vector<double>& weight) {
  for (std::vector<double>& row : x) {
    const size_t width = weight.size();  // Of the row, or of each of its heads.
    for (double* head = row.data(); head < row.data() + row.size(); head += width) {
      const double rms = std::sqrt(dot(head, head, width) / width + kEps);
      for (size_t i = 0; i < width; ++i) head[i] *= weight[i] / rms;
    }
  }
  return x;
}

Rows rotated(Rows x) {
  for (size_t t = 0; t < x.size(); ++t) {
    for (size_t i = 0; i < x[t].size(); i += 2) {
      const double angle = t * std::pow(kRopeBase, -static_cast<double>(i % kHeadDim) / kHeadDim);
      const double first = x[t][i];
      x[t][i] = first * std::cos(angle) - x[t][i + 1] * std::sin(angle);
      x[t][i + 1] = x[t][i + 1] * std::cos(angle) + first * std::sin(angle);
    }
  }
  return x;
}

Rows hadamard(const Rows& x) {
  Rows y(x.size(), std::vector<double>(x[0].size()));
  for (size_t t = 0; t < x.size(); ++t) {
    for (size_t i = 0; i < x[t].size(); ++i) {
      for (size_t j = 0; j < kHeadDim; ++j) {
        const double sign = std::popcount(i & j) % 2 == 0 ? 1 : -1;
        y[t][i] += sign * x[t][i - i % kHeadDim + j] / std::sqrt(kHeadDim);
      }
    }
  }
  return y;
}

/// The nearest of the values of the codes below `codes`, with either sign.
double nearest(double value, double (*value_of)(int), int codes) {
  const int code = std::ranges::min(std::views::iota(0, codes), {}, [&](int candidate) {
    return std::abs(value_of(candidate) - std::abs(value));
  });
  return std::copysign(value_of(code), value);
}

double peak(std::span<const double> values) {
  return std::abs(std::ranges::max(values, {}, [](double value) { return std::abs(value); }));
}

void round_head(std::span<double> head, KvType cache) {
  const double largest = peak(head);
  for (size_t first = 0; first < head.size(); first += 16) {
    const std::span block = head.subspan(first, 16);
    const double unit = nearest(peak(block) / largest * 448, e4m3_value, 127) * largest / (448 * 6);
    for (double& x : block) {
      if (cache == KvType::kInt8) x = std::round(x / largest * 127) * largest / 127;
      if (cache == KvType::kFp8) x = nearest(x / largest * 448, e4m3_value, 127) * largest / 448;
      if (cache == KvType::kNvfp4) x = nearest(x / unit, e2m1_value, 8) * unit;
    }
  }
}

Rows stored(Rows x, KvType cache) {
  for (std::vector<double>& row : x) {
    for (size_t i = 0; is_quantized(cache) && i < row.size(); i += kHeadDim)
      round_head(std::span(row).subspan(i, kHeadDim), cache);
  }
  return x;
}

Rows attended(const Rows& q, const Rows& k, const Rows& v) {
  Rows out(q.size(), std::vector<double>(q[0].size()));
  for (size_t t = 0; t < q.size(); ++t) {
    for (size_t head = 0; head < TinyLlama::kHeads; ++head) {
      const size_t own = head * kHeadDim;
      const size_t shared = head / (TinyLlama::kHeads / TinyLlama::kKvHeads) * kHeadDim;
      double total = 0;
      for (size_t s = 0; s <= t; ++s) {
        const double p = std::exp(dot(&q[t][own], &k[s][shared], kHeadDim) / std::sqrt(kHeadDim));
        total += p;
        for (size_t i = 0; i < kHeadDim; ++i) out[t][own + i] += p * v[s][shared + i];
      }
      for (size_t i = 0; i < kHeadDim; ++i) out[t][own + i] /= total;
    }
  }
  return out;
}

template <class Combine>
Rows combined(Rows a, const Rows& b, Combine combine) {
  for (size_t t = 0; t < a.size(); ++t) std::ranges::transform(a[t], b[t], a[t].begin(), combine);
  return a;
}

GgufFile::Tensor random_norm(uint32_t width, Random& random) {
  std::string data;
  for (const double value : random.normals(width, 0.2, 1))
    data += bytes_of(static_cast<float>(value));
  return {0, {width}, data};
}

GgufFile::Tensor random_matrix(Format format, uint32_t rows, uint32_t cols, Random& random,
                               double gain = 1) {
  return {static_cast<uint32_t>(format),
          {rows, cols},
          bytes_in(random_blocks(format, rows, cols, random, gain / std::sqrt(cols)))};
}

std::vector<double> values_of(const GgufFile& file, const std::string& name) {
  const GgufFile::Tensor& tensor = file.tensors.at(name + ".weight");
  return reference_decode(static_cast<Format>(tensor.type), std::as_bytes(std::span(tensor.data)))
      .values;
}

Rows embedded(const GgufFile& file, std::span<const int32_t> ids) {
  constexpr int64_t kWidth = TinyLlama::kHidden;
  const std::vector<double> embedding = values_of(file, "token_embd");
  Rows x;
  for (const int32_t id : ids)
    x.emplace_back(embedding.begin() + id * kWidth, embedding.begin() + (id + 1) * kWidth);
  return x;
}

/// `w` gives a layer's tensors by name.
template <class Weights>
Rows after_feed_forward(const Rows& x, const Weights& w, const char* norm) {
  Rows h = normalized(x, w(norm));
  h = combined(times(h, w("ffn_gate")), times(h, w("ffn_up")),
               [](double gate, double up) { return gate / (1 + std::exp(-gate)) * up; });
  return combined(x, times(h, w("ffn_down")), std::plus<>());
}

}  // namespace

TinyLlama::TinyLlama(const std::function<Format(const std::string&)>& format_of, uint32_t layers)
    : layer_count(layers) {
  file.keys = {{"general.architecture", "llama"},
               {"llama.block_count", layer_count},
               {"llama.embedding_length", kHidden},
               {"llama.feed_forward_length", kFeedForward},
               {"llama.attention.head_count", kHeads},
               {"llama.attention.head_count_kv", kKvHeads},
               {"llama.attention.layer_norm_rms_epsilon", kEps},
               {"llama.rope.freq_base", kRopeBase},
               {"llama.context_length", kContext}};
  Random random(1);
  const auto matrix = [&](const std::string& name, uint32_t rows, uint32_t cols, double gain = 1) {
    file.tensors[name + ".weight"] = random_matrix(format_of(name), rows, cols, random, gain);
  };
  const auto norm = [&](const std::string& name) {
    file.tensors[name + ".weight"] = random_norm(kHidden, random);
  };
  matrix("token_embd", kVocab, kHidden, std::sqrt(kHidden));
  for (uint32_t layer = 0; layer < layer_count; ++layer) {
    const std::string prefix = concat("blk.", layer, ".");
    norm(prefix + "attn_norm");
    matrix(prefix + "attn_q", kHeads * kHeadDim, kHidden, 1.5);
    matrix(prefix + "attn_k", kKvHeads * kHeadDim, kHidden);
    matrix(prefix + "attn_v", kKvHeads * kHeadDim, kHidden);
    matrix(prefix + "attn_output", kHidden, kHeads * kHeadDim);
    norm(prefix + "ffn_norm");
    matrix(prefix + "ffn_gate", kFeedForward, kHidden);
    matrix(prefix + "ffn_up", kFeedForward, kHidden);
    matrix(prefix + "ffn_down", kHidden, kFeedForward);
  }
  norm("output_norm");
  matrix("output", kVocab, kHidden);
}

Rows TinyLlama::logits(std::span<const int32_t> ids, KvType cache) const {
  const auto values = [&](const std::string& name) { return values_of(file, name); };
  Rows x = embedded(file, ids);
  for (uint32_t layer = 0; layer < layer_count; ++layer) {
    const auto w = [&](const char* name) { return values(concat("blk.", layer, ".", name)); };
    Rows h = normalized(x, w("attn_norm"));
    const auto turned = [&](const char* name) {
      const Rows heads = rotated(times(h, w(name)));
      return cache == KvType::kNvfp4 ? hadamard(heads) : heads;
    };
    h = attended(turned("attn_q"), stored(turned("attn_k"), cache),
                 stored(times(h, w("attn_v")), cache));
    x = combined(x, times(h, w("attn_output")), std::plus<>());
    x = after_feed_forward(x, w, "ffn_norm");
  }
  const bool tied = !file.tensors.contains("output.weight");
  return times(normalized(x, values("output_norm")), values(tied ? "token_embd" : "output"));
}

void TinyLlama::make_mtp_layer() {
  Random random(2);
  const std::string at = concat("blk.", --layer_count, ".");
  const auto tensor = [&](const char* name) -> auto& {
    return file.tensors[at + name + ".weight"];
  };
  file.tensors.erase(at + "ffn_norm.weight");
  for (const char* name :
       {"post_attention_norm", "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"})
    tensor(name) = random_norm(kHidden, random);
  for (const char* name : {"attn_q_norm", "attn_k_norm"})
    tensor(name) = random_norm(kHeadDim, random);
  tensor("attn_q") = random_matrix(Format::kF16, 2 * kHeads * kHeadDim, kHidden, random);
  tensor("nextn.eh_proj") = random_matrix(Format::kF16, kHidden, 2 * kHidden, random);
}

Rows TinyLlama::mtp_logits(std::vector<int32_t> ids, const Rows& residual,
                           std::span<const int32_t> drafts) const {
  const auto w = [&](const char* name) {
    return values_of(file, concat("blk.", layer_count, ".", name));
  };
  Rows hidden = normalized(residual, values_of(file, "output_norm"));
  hidden.insert(hidden.begin(), std::vector<double>(kHidden));
  for (size_t pass = 0; pass <= drafts.size(); ++pass) {
    if (pass > 0) ids.push_back(drafts[pass - 1]);
    Rows x = normalized(embedded(file, ids), w("nextn.enorm"));
    const Rows before = normalized(hidden, w("nextn.hnorm"));
    for (size_t t = 0; t < x.size(); ++t)
      x[t].insert(x[t].end(), before[t].begin(), before[t].end());
    x = times(x, w("nextn.eh_proj"));

    Rows h = normalized(x, w("attn_norm")), queries(x.size()), gates(x.size());
    const Rows both = times(h, w("attn_q"));
    for (size_t t = 0; t < x.size(); ++t) {
      for (size_t i = 0; i < both[t].size(); ++i)
        (i / kHeadDim % 2 == 0 ? queries : gates)[t].push_back(both[t][i]);
    }
    h = attended(rotated(normalized(queries, w("attn_q_norm"))),
                 rotated(normalized(times(h, w("attn_k")), w("attn_k_norm"))),
                 times(h, w("attn_v")));
    h = combined(h, gates, [](double value, double gate) { return value / (1 + std::exp(-gate)); });
    x = combined(x, times(h, w("attn_output")), std::plus<>());
    x = after_feed_forward(x, w, "post_attention_norm");
    hidden.push_back(normalized(x, w("nextn.shared_head_norm")).back());
  }
  return times({hidden.end() - std::ssize(drafts) - 1, hidden.end()}, values_of(file, "output"));
}

}  // namespace qmill::test
