// Attention's inner loop, as a table for each instruction set.
#pragma once

#include <array>
#include <cfloat>

#include "args/attention.h"

namespace qmill::cpu {

/// The queries that share a pass over the keys, and their online softmax.
struct QueryRows {
  static constexpr int kRows = 4;
  using Row = std::array<float, kMaxHeadDim>;

  std::array<Row, kRows> queries{};  ///< Scaled so that a dot product is an exponent of 2.
  std::array<Row, kRows> out{};      ///< Not divided by `sum`.
  std::array<float, kRows> max = {-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX};
  std::array<float, kRows> sum{};
};

/// One KV head's part of a page.
struct PageView {
  const void* keys;
  const void* values;
  int width;
  int used;                                   ///< No slot from this one on is read.
  std::array<int, QueryRows::kRows> visible;  ///< The slots that each row sees, at most `used`.
};

using PageKernel = void (*)(const PageView& page, QueryRows& rows);

struct AttentionKernels {
  const char* name;
  PageKernel f16;
  PageKernel bf16;
};

extern const AttentionKernels kPortableAttention;
extern const AttentionKernels kAvx2Attention;  ///< Defined on x86-64 alone.

}  // namespace qmill::cpu
