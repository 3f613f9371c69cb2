#include "cpu/attention/unfused.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/attention/elements.h"

namespace qmill::cpu {
namespace {

/// The channels of one task, so that a single long line is shared too.
constexpr int64_t kTaskChannels = 1 << 16;

void softmax_row(const attn::Problem& p, const attn::Query& query) {
  const std::byte* x = p.queries.row(query.sequence, query.token, query.head);
  const auto exponent = [&](int key) {
    if ((p.visibility.bits<uint32_t>(query, key) & 1) == 0) return -INFINITY;
    return p.scoring.exponent(query, key, load(x, attn::element_of(p.queries.type), key));
  };
  float max = -FLT_MAX;
  for (int key = 0; key < p.out.dim; ++key) max = std::max(max, exponent(key));
  double sum = 0;
  for (int key = 0; key < p.out.dim; ++key) sum += std::exp2(exponent(key) - max);
  const float factor =
      p.finish(query.sequence, query.token, query.head, max, static_cast<float>(sum), false);
  std::byte* y = p.out.row(query.sequence, query.token, query.head);
  for (int key = 0; key < p.out.dim; ++key) {
    store(y, attn::element_of(p.out.type), key, std::exp2(exponent(key) - max) * factor);
  }
}

}  // namespace

void softmax(ThreadPool& pool, const attn::Problem& problem) {
  pool.run(problem.score_rows(),
           [&](int64_t row, int) { softmax_row(problem, problem.query_of_row(row)); });
}

void convert(ThreadPool& pool, const attn::Conversion& conversion) {
  const float scale = conversion.scale != nullptr ? *conversion.scale : 1;
  const int64_t parts = ceil_div(conversion.channels, kTaskChannels);
  const bool copies = conversion.only_copies();
  pool.run(conversion.lines() * parts, [&](int64_t task, int) {
    const attn::Line line = conversion.line(task / parts);
    const auto ends = conversion.ends(conversion.origin(line, 0), line);
    if (ends.to == nullptr) return;
    const int64_t first = task % parts * kTaskChannels;
    const int64_t end = std::min(first + kTaskChannels, conversion.channels);
    if (copies && ends.from != nullptr) {
      const int64_t bytes = attn::element_bytes(conversion.x.type);
      std::memmove(ends.to + first * bytes, ends.from + first * bytes, (end - first) * bytes);
      return;
    }
    for (int64_t i = first; i < end; ++i) {
      float value = 0;
      if (ends.from != nullptr) {
        value = load(ends.from, conversion.x.type, i) * scale;
        if (conversion.bias.data != nullptr)
          value += load(conversion.bias.at(line, 0), conversion.bias.type, i);
        if (conversion.gain.data != nullptr)
          value *= load(conversion.gain.at(line, 0), conversion.gain.type, i);
      }
      store(ends.to, conversion.y.type, i, value);
    }
  });
}

}  // namespace qmill::cpu
