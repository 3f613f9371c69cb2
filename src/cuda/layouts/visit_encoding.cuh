// Lets one kernel hold the loops of all encodings, and so take weights of different formats in one
// launch.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>
#include <type_traits>
#include <utility>

#include "formats/list.h"

namespace qmill::cuda {

/// Most models use these formats, so they are tested first. Each comparison shows in the time of a
/// small product, but a binary search is slower still, since each taken branch waits for an
/// instruction fetch.
inline constexpr std::array kCommonFormats{
    Format::kQ4_K,        Format::kQ4_0, format::ZeroPoint<4, 128>::kFormat,
    Format::kQ6_K,        Format::kF16,  Format::kIQ4_XS,
    Format::kIQ4_NL,      Format::kQ8_0, Format::kF8_E4M3,
    Format::kF8_E4M3_128, Format::kNVFP4};

template <size_t... Place>
consteval auto search_order(std::index_sequence<Place...> /*places*/) {
  const auto rank = [](Format id) { return std::ranges::find(kCommonFormats, id); };
  std::array places{std::pair{rank(std::tuple_element_t<Place, format::All>::kFormat), Place}...};
  std::ranges::sort(places);
  return std::array{places[Place].second...};
}

/// Indices into `format::All`, in the order in which the formats are tested.
inline constexpr auto kSearchOrder =
    search_order(std::make_index_sequence<std::tuple_size_v<format::All>>{});

template <size_t Index>
using FormatAt = std::tuple_element_t<kSearchOrder[Index], format::All>;

/// Calls `f(E{})` for the encoding E of format `id`, which must be in the list.
template <size_t Index = 0, class Visitor>
__device__ __forceinline__ void visit_encoding(Format id, Visitor&& f) {
  using F = FormatAt<Index>;
  using E = typename F::Encoding;
  if constexpr (Index + 1 < std::tuple_size_v<format::All>) {
    if constexpr (std::is_same_v<E, typename FormatAt<Index + 1>::Encoding>) {
      // Neighbours with one encoding share its code.
      visit_encoding<Index + 1>(id == F::kFormat ? FormatAt<Index + 1>::kFormat : id, f);
    } else {
      if (id != F::kFormat) return visit_encoding<Index + 1>(id, f);
      f(E{});
    }
  } else {
    f(E{});
  }
}

}  // namespace qmill::cuda
