// The one list of formats, which dispatch, tests and benchmarks walk.
#pragma once

#include <cstdint>
#include <tuple>
#include <utility>

#include "formats/decode.h"
#include "formats/dense.h"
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
#include "qmill/weight.h"

namespace qmill {
namespace format {

using All = std::tuple<F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K>;

}  // namespace format

[[noreturn]] void fail_unknown_format(Format id);

/// Calls `f(F{})` for each format F.
template <class Visitor>
constexpr void for_each_format(Visitor&& f) {
  std::apply([&](auto... formats) { (f(formats), ...); }, format::All{});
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

/// The bytes in which a file stores a row of `cols` values.
inline size_t row_bytes(Format id, int64_t cols) {
  const FormatInfo& info = format_info(id);
  return static_cast<size_t>(cols / info.block_values * info.block_bytes);
}

}  // namespace qmill
