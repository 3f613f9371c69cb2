// A pass over the rows of `qkv`: all of `prepare_qkv`, or the first half of a prefill.
#pragma once

#include <cmath>
#include <cstdint>

#include "plan/attention/conversion.h"
#include "plan/attention/preparation.h"
#include "qmill/prepare_qkv.h"

namespace qmill::attn {

struct RowPass : Problem {
  Preparation preparation;
  /// The output for the queries. If it has enough heads, it also gets the keys and values.
  HeadRows prepared;
  Element prepared_type;
  int min_tokens = 0;  ///< Sequences with fewer queries are left to the decode kernel.

  // The rest is as in `PrepareQkvArgs`. Strides count floats.
  const float* bias = nullptr;
  int64_t bias_stride = 0;
  const float* frequencies = nullptr;
  int64_t frequencies_stride = 0;
  const float* table = nullptr;
  int64_t table_strides[2] = {};
  int table_positions = 0;
  const float* scale = nullptr;
  bool caches_unrotated = false;

  static RowPass of(const PrepareQkvArgs& args);
  /// The queries go to `data`, as contiguous heads of `dim` values of `type`.
  static RowPass before_attention(const Problem& problem, const Preparation& preparation,
                                  void* data, DType type, int dim);

  /// A sequence's entry of `frequencies`, which must be present, in fixed point.
  QMILL_HOST_DEVICE RopeFrequency own_frequency(int sequence, int pair) const {
    const double turns =
        frequencies[sequence * frequencies_stride + pair] * (std::numbers::inv_pi / 2);
    const auto fraction = static_cast<uint64_t>(std::llrint((turns - std::rint(turns)) * 0x1p63))
                          << 1;
    return {static_cast<uint32_t>(fraction), static_cast<uint32_t>(fraction >> 32)};
  }

  /// The cosine and sine of `pair` for the token in `row`, or null if the table lacks them.
  constexpr const float* table_entry(const TokenPlace& place, int row, int pair) const {
    const int position = preparation.rope_position(pair, row, place.position);
    if (position < 0 || position >= table_positions) return nullptr;
    return table + place.sequence.index * table_strides[0] + position * table_strides[1] + 2 * pair;
  }
};

}  // namespace qmill::attn
