// The one list of formats, which dispatch, tests and benchmarks walk.
#pragma once

#include <cstdint>
#include <tuple>
#include <utility>

#include "formats/bytes.h"
#include "formats/decode.h"
#include "formats/dense.h"
#include "formats/iq1_m.h"
#include "formats/iq1_s.h"
#include "formats/iq2_s.h"
#include "formats/iq2_xs.h"
#include "formats/iq2_xxs.h"
#include "formats/iq3_s.h"
#include "formats/iq3_xxs.h"
#include "formats/iq4_nl.h"
#include "formats/iq4_xs.h"
#include "formats/mxfp4.h"
#include "formats/nvfp4.h"
#include "formats/q1_0.h"
#include "formats/q2_0.h"
#include "formats/q2_k.h"
#include "formats/q3_k.h"
#include "formats/q4_0.h"
#include "formats/q4_1.h"
#include "formats/q4_k.h"
#include "formats/q5_0.h"
#include "formats/q5_1.h"
#include "formats/q5_k.h"
#include "formats/q6_k.h"
#include "formats/q8_0.h"
#include "formats/tq1_0.h"
#include "formats/tq2_0.h"
#include "formats/zero_point.h"
#include "qmill/weight.h"

namespace qmill {
namespace format {

using Gguf = std::tuple<F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K,
                        IQ4_NL, IQ4_XS, MXFP4, IQ3_XXS, IQ3_S, IQ2_XXS, IQ2_XS, IQ2_S, IQ1_S, IQ1_M,
                        F8_E4M3, NVFP4, Q1_0, Q2_0, TQ2_0, TQ1_0>;

/// For qmill/grouped.h, shortest first. A longer block repeats its group's scale and zero less
/// often.
using Grouped = std::tuple<ZeroPoint<4, 32>, ZeroPoint<4, 64>, ZeroPoint<4, 128>, ZeroPoint<8, 32>,
                           ZeroPoint<8, 128>>;

/// Those of qmill/scaled.h that GGUF lacks.
using Scaled = std::tuple<F8_E4M3_128, I8>;

/// What a back end handles.
using All = decltype(std::tuple_cat(Gguf{}, Grouped{}, Scaled{}));

}  // namespace format

[[noreturn]] void fail_unknown_format(Format id);

/// Calls `f(F{})` for each format F of `List`.
template <class List = format::Gguf, class Visitor>
constexpr void for_each_format(Visitor&& f) {
  std::apply([&](auto... formats) { (f(formats), ...); }, List{});
}

/// Returns `f(F{})` for the format F that `id` names, or throws `InvalidArgument`.
template <size_t Index = 0, class Visitor>
auto visit_format(Format id, Visitor&& f) {
  using F = std::tuple_element_t<Index, format::All>;
  if constexpr (Index + 1 < std::tuple_size_v<format::All>) {
    if (id != F::kFormat) return visit_format<Index + 1>(id, std::forward<Visitor>(f));
  } else {
    if (id != F::kFormat) fail_unknown_format(id);
  }
  return f(F{});
}

constexpr bool is_dense(Format id) {
  return id == Format::kF32 || id == Format::kF16 || id == Format::kBF16;
}

/// Whether this is a format of qmill/grouped.h, which back ends see as one of `format::Grouped`.
constexpr bool is_grouped(Format id) { return id >= Format::kGptq && id <= Format::kCompressedInt; }

/// Whether this is one of `format::Scaled`.
constexpr bool needs_scales(Format id) { return id == Format::kF8_E4M3_128 || id == Format::kI8; }

inline bool has_blocks(Format id) {
  return visit_format(id, []<class F>(F) { return BlockFormat<F>; });
}

inline int64_t count_outer_scales(Format id, int64_t cols) {
  return visit_format(id, [&]<class F>(F) { return count_outer_scales<F>(cols); });
}

/// The bytes of the blocks of a row of `cols` values.
inline size_t row_bytes(Format id, int64_t cols) {
  return visit_format(id, [&]<class F>(F) {
    return static_cast<size_t>(cols / F::kValues) * sizeof(typename F::Block);
  });
}

}  // namespace qmill
