// The tiled layout of each encoding: its sizes, and the exact value of any one weight in it.
//
// Kernels multiply in fp16. So that no weight overflows or vanishes there, they work on each row
// times a power of two, and multiply the finished sums by the row's scale.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "formats/decode.h"
#include "formats/list.h"
#include "formats/tiled/codes.h"
#include "formats/tiled/scales.h"
#include "formats/tiled/shape.h"

namespace qmill::tiled {

/// The step of `tile` that holds `column`. `shape` is a copy because device code cannot refer to a
/// host constant: in a constexpr function nvcc compiles that to a trap, without a word.
constexpr const uint16_t* step_of(Shape shape, const uint16_t* tile, int column) {
  return tile + shape.tile_bytes(column / kStepCols) / 2;
}

template <class Encoding>
struct Layout;

template <int Bits, Scaling S>
struct Layout<Linear<Bits, S>> {
  using Codes = tiled::Codes<Bits>;
  using Scales = tiled::Scales<S>;

  static constexpr Shape kShape{Scales::kHeaderWords * kRowPairs * 4,
                                Codes::kBytes + Scales::kStepWords* kRowPairs * 4};
  static constexpr int kGroupCols = group_values(S);

  /// What a kernel's weights are, relative to the stored `d` and `m`'s.
  static constexpr float unit(int row) { return Codes::unit(row % 2) * Scales::kScaleUnit; }

  /// `column` counts from the start of `tile`.
  static constexpr float value(const uint16_t* tile, int row, int column, float row_scale) {
    const uint16_t* step = step_of(kShape, tile, column);
    const GroupScales scales =
        Scales::read(tile, step + Codes::kBytes / 2, row, column / kGroupCols);
    const float lowering = row_scale * unit(row);
    return decode<Linear<Bits, S>>(scales.d.to_float() * lowering, scales.m.to_float() * lowering,
                                   scales.scale, scales.min,
                                   Codes::read(step, row, column % kStepCols));
  }
};

/// A step holds each lane's 32 values unchanged, in the order of its registers and in runs of 16
/// bytes. Types with more range than fp16 follow them with each row's gain, the inverse of its
/// scale, as a bf16.
template <class T>
struct Layout<Dense<T>> {
  static constexpr bool kHasGain = !std::is_same_v<T, Half>;
  static constexpr int kValueBytes = kSlabRows * kStepCols * sizeof(T);
  static constexpr Shape kShape{0, kValueBytes + (kHasGain ? kSlabRows * 2 : 0)};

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

}  // namespace qmill::tiled
