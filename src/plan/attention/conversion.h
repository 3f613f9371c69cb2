// A call of `convert` as the kernels of both back ends see it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "qmill/unfused.h"

namespace qmill::attn {

enum class Element : uint8_t { kF32, kF16, kBF16, kInt8, kFp8 };

constexpr int element_bytes(Element type) {
  if (type == Element::kF32) return 4;
  return type == Element::kF16 || type == Element::kBF16 ? 2 : 1;
}

constexpr Element element_of(DType type, ByteType bytes = {}) {
  if (type == DType::kU8) return bytes == ByteType::kInt8 ? Element::kInt8 : Element::kFp8;
  if (type == DType::kF32) return Element::kF32;
  return type == DType::kF16 ? Element::kF16 : Element::kBF16;
}

/// The indices of one head of one token, whose channels are contiguous.
struct Line {
  int64_t sequence;
  int64_t token;
  int64_t head;
};

struct Operand {
  std::byte* data;          ///< Null if absent.
  int64_t sequence_stride;  ///< In bytes, like the other two.
  int64_t token_stride;
  int64_t head_stride;
  Element type;

  constexpr std::byte* at(const Line& line, int64_t channel) const {
    return data + line.sequence * sequence_stride + line.token * token_stride +
           line.head * head_stride + channel * element_bytes(type);
  }
};

struct Conversion {
  Operand x, y, bias, gain;
  const float* scale;
  int64_t sequences, tokens, heads, channels;
  const int* rows;  ///< Null, or as in `ConvertArgs`.
  int64_t rows_stride;
  int64_t row_count;
  bool pads;  ///< Whether `rows` index x, so that y is the padded side.

  struct Ends {
    const std::byte* from;  ///< Null for zeros.
    std::byte* to;          ///< Null for a token that is dropped.
  };

  constexpr bool only_copies() const {
    return x.type == y.type && scale == nullptr && bias.data == nullptr && gain.data == nullptr;
  }

  constexpr int64_t lines() const { return sequences * tokens * heads; }
  constexpr Line line(uint64_t index) const {
    const uint64_t token = index / heads;
    return {static_cast<int64_t>(token / tokens), static_cast<int64_t>(token % tokens),
            static_cast<int64_t>(index % heads)};
  }

  /// The addresses of a line's head in token 0 of its sequence. In the tensor that `rows` indexes,
  /// the address is that in row 0.
  constexpr Ends origin(const Line& line, int64_t channel) const {
    const bool packs = rows != nullptr;
    return {x.at({packs && pads ? 0 : line.sequence, 0, line.head}, channel),
            y.at({packs && !pads ? 0 : line.sequence, 0, line.head}, channel)};
  }

  constexpr Ends ends(const Ends& origin, const Line& line) const {
    const auto from = [&](int64_t token) { return origin.from + token * x.token_stride; };
    const auto to = [&](int64_t token) { return origin.to + token * y.token_stride; };
    if (rows == nullptr) return {from(line.token), to(line.token)};
    const int row = rows[line.sequence * rows_stride + line.token];
    const bool exists = row >= 0 && row < row_count;
    return pads ? Ends{exists ? from(row) : nullptr, to(line.token)}
                : Ends{from(line.token), exists ? to(row) : nullptr};
  }
};

}  // namespace qmill::attn
