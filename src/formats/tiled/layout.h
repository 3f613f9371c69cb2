// The tiled layout of each encoding: its sizes, and the exact value of any one weight in it.
//
// Kernels multiply in fp16. So that no weight overflows or vanishes there, they work on each row
// times a power of two, and multiply the finished sums by the row's scale.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "formats/decode.h"
#include "formats/list.h"
#include "formats/tiled/codes.h"
#include "formats/tiled/scaled_layouts.h"
#include "formats/tiled/scales.h"
#include "formats/tiled/shape.h"
#include "formats/tiled/vector_layout.h"

namespace qmill::tiled {

/// The entries of a table that gives the levels of two mapped codes at once.
constexpr int kLevelPairs = 256;

template <ScalarEncoding E>
struct Layout<E> {
  using Codes = tiled::Codes<E::kBits, MappedEncoding<E>>;
  /// The codes that a kernel multiplies by a scale. A mapped code has become a byte by then.
  using Isolated = tiled::Codes<MappedEncoding<E> ? 8 : E::kBits>;
  using Scales = tiled::Scales<E>;

  static constexpr Shape kShape{
      .header_bytes = Scales::kHeaderWords * kRowPairs * 4,
      .step_bytes = Codes::kBytes + Scales::kStepWords * kRowPairs * 4,
      .short_tiles =
          Scales::kHeaderWords == 0 ||
          (ScaledBy<E, Scaling::kBlockZero, Scaling::kLongBlock> && E::kGroupValues < kTileCols),
      .level_pair_bytes = MappedEncoding<E> ? kLevelPairs * 4 : 0,
      .table_readers = MappedEncoding<E> ? kLanes : 1};

  /// What a kernel's weights are, relative to the stored `d` and `m`'s.
  static constexpr float unit(int row) { return Isolated::unit(row % 2) * Scales::kScaleUnit; }

  /// In these two, `column` counts from the start of `tile`. `d` and `m` are as they are stored.
  static constexpr GroupScales scales(const uint16_t* tile, int row, int column, float row_scale) {
    GroupScales scales = Scales::read(tile, step_of(kShape, tile, column) + Codes::kBytes / 2, row,
                                      column / E::kGroupValues);
    if constexpr (E::kScaling == Scaling::kExponent)
      scales.scale = Scales::top(row_scale) - scales.scale;
    return scales;
  }

  static constexpr float value(const uint16_t* tile, int row, int column, float row_scale) {
    const GroupScales group = scales(tile, row, column, row_scale);
    const float lowering = row_scale * unit(row);
    return decode<E>(group.d.to_float() * lowering, group.m.to_float() * lowering, group.scale,
                     group.min,
                     Codes::read(step_of(kShape, tile, column), row, column % kStepCols));
  }
};

/// A step holds each lane's 32 values unchanged, in the order of its registers and in runs of 16
/// bytes. Types with more range than fp16 follow them with each row's gain, the inverse of its
/// scale, as a bf16.
template <class T>
struct Layout<Dense<T>> {
  static constexpr bool kHasGain = !std::is_same_v<T, Half>;
  static constexpr int kValueBytes = kSlabRows * kStepCols * sizeof(T);
  static constexpr Shape kShape{.header_bytes = 0,
                                .step_bytes = kValueBytes + (kHasGain ? kSlabRows * 2 : 0),
                                .short_tiles = true};

  /// Where a step keeps a value, in units of T.
  static constexpr int index(int row, int column) {
    constexpr int kRun = 16 / sizeof(T);
    const Owner owner = owner_of(row, column);
    const int position = 4 * owner.column_pair + 2 * (row % 2) + owner.half;
    return (position / kRun * kLanes + owner.lane) * kRun + position % kRun;
  }

  static constexpr T stored(const uint16_t* tile, int row, int column) {
    const uint16_t* step = step_of(kShape, tile, column);
    std::array<uint16_t, sizeof(T) / 2> bits{};
    for (size_t i = 0; i < bits.size(); ++i) {
      bits[i] = step[index(row, column % kStepCols) * bits.size() + i];
    }
    return std::bit_cast<T>(bits);
  }

  static constexpr float value(const uint16_t* tile, int row, int column, float /*row_scale*/) {
    if constexpr (std::is_same_v<T, float>) {
      return stored(tile, row, column);
    } else {
      return stored(tile, row, column).to_float();
    }
  }
};

inline Shape shape_of(Format format) {
  return visit_format(format, []<class F>(F) { return Layout<typename F::Encoding>::kShape; });
}

/// One copy of the tables of `weights`, in order. Neighbours of one format share one.
inline int table_bytes(std::span<const Weight> weights) {
  int bytes = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (i == 0 || weights[i].format != weights[i - 1].format)
      bytes += shape_of(weights[i].format).table_bytes();
  }
  return bytes;
}

}  // namespace qmill::tiled
