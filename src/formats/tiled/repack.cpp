#include "formats/tiled/repack.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "formats/tiled/layout.h"

namespace qmill::tiled {
namespace {

using Rows = std::span<const std::byte* const>;

/// The tile of `slab` that holds `column`, and the step that does.
template <class L, class U16>
U16* tile_at(U16* slab, int64_t column) {
  return slab + column / kTileCols * (L::kShape.tile_bytes() / 2);
}

template <class L, class U16>
U16* step_at(U16* slab, int64_t column) {
  const int step = static_cast<int>(column % kTileCols / kStepCols);
  return tile_at<L>(slab, column) + L::kShape.tile_bytes(step) / 2;
}

/// Keeps the largest finite magnitude that it is shown.
class Peak {
 public:
  void add(float value) {
    if (std::isfinite(value)) peak_ = std::max(peak_, std::abs(value));
  }

  /// The power of two that takes the peak into [2^exponent, 2^(exponent + 1)), as far as both it
  /// and its inverse are normal floats.
  float gain(int exponent) const {
    if (peak_ == 0) return 1;
    return std::ldexp(1.0F, std::clamp(exponent - std::ilogb(peak_), -126, 126));
  }

 private:
  float peak_ = 0;
};

/// `value * factor`, for a product that is exact. Infinities and NaNs keep their bits.
Half scaled(Half value, float factor) {
  const float real = value.to_float();
  return std::isfinite(real) ? Half::from_float(real * factor) : value;
}

/// Writes one plane of a row pair's step, from the 64 codes of each row.
template <class Codes, class P>
void write_plane(const uint8_t* even, const uint8_t* odd, int pair, uint16_t* step) {
  if constexpr (P::kWidth > 0) {
    constexpr int kPairsPerWord = 8 / P::kWidth;
    std::array<uint16_t, kStepCols> both;
    for (int i = 0; i < kStepCols; ++i) {
      both[Codes::place(i)] = (even[i] >> P::kFirst & P::kMask) | (odd[i] >> P::kFirst & P::kMask)
                                                                      << P::bit(0, 1);
    }
    for (int word = 0; word < P::kWords; ++word) {
      std::array<uint16_t, 8> halves{};  // Of the four lanes, in the order of their columns.
      for (int j = 0; j < kPairsPerWord; ++j) {
        const int first = step_column(0, word * kPairsPerWord + j, 0);
        for (int i = 0; i < 8; ++i) halves[i] |= both[first + i] << P::bit(j, 0);
      }
      for (int lane = 0; lane < 4; ++lane) {
        std::memcpy(step + P::index(4 * pair + lane, word, 0), &halves[2 * lane], 4);
      }
    }
  }
}

/// Brings the scales of a row into the form in which they are stored, and returns the row's scale.
template <class E>
float lift_row(std::span<GroupScales> groups, int row) {
  using L = Layout<E>;
  if constexpr (E::kScaling == Scaling::kExponent) {
    const float row_scale =
        L::Scales::row_scale(std::ranges::max(groups, {}, &GroupScales::scale).scale);
    for (GroupScales& group : groups) group.scale = L::Scales::top(row_scale) - group.scale;
    return row_scale;
  } else if constexpr (E::kScaling == Scaling::kFloat8) {
    return 1 / L::unit(row);
  } else {
    // The groups of a block repeat its d and m.
    constexpr size_t kRepeats = L::kShape.short_tiles ? 1 : kTileCols / E::kGroupValues;
    Peak peak;
    for (size_t g = 0; g < groups.size(); g += kRepeats) {
      peak.add(groups[g].d.to_float());
      peak.add(groups[g].m.to_float());
    }
    const float gain = peak.gain(15);
    for (size_t g = 0; g < groups.size(); g += kRepeats) {
      const Half d = scaled(groups[g].d, gain);
      const Half m = scaled(groups[g].m, gain);
      for (GroupScales& group : groups.subspan(g, kRepeats)) group = {d, m, group.scale, group.min};
    }
    return 1 / (gain * L::unit(row));
  }
}

template <ScalarFormat F>
void pack(int64_t cols, Rows rows, uint16_t* slab, float* row_scales) {
  using E = typename F::Encoding;
  using L = Layout<E>;
  using Codes = typename L::Codes;
  constexpr int kGroups = F::kValues / E::kGroupValues;
  const int64_t blocks = cols / F::kValues;
  const int64_t padded_cols = round_up(cols, kStepCols);
  std::vector<uint8_t> codes(2 * padded_cols);
  std::vector<GroupScales> groups(blocks * kGroups);

  const auto split_row = [&](int row, uint8_t* row_codes) {
    for (int64_t b = 0; b < blocks; ++b) {
      const Parts<F::kValues> parts = F::split(load_block<F>(rows[row], b));
      std::ranges::copy(parts.code, row_codes + b * F::kValues);
      for (int g = 0; g < kGroups; ++g) {
        groups[b * kGroups + g] = {parts.d, parts.m, parts.scale[g], parts.min[g]};
      }
    }
    row_scales[row] = lift_row<E>(groups, row);
    for (int64_t g = 0; g < std::ssize(groups); ++g) {
      const int64_t column = g * E::kGroupValues;
      L::Scales::write(tile_at<L>(slab, column), step_at<L>(slab, column) + Codes::kBytes / 2, row,
                       static_cast<int>(column % kTileCols / E::kGroupValues), groups[g]);
    }
  };

  for (int row = 0; row < std::ssize(rows); row += 2) {
    uint8_t* even = codes.data();
    uint8_t* odd = even + padded_cols;
    split_row(row, even);
    if (row + 1 < std::ssize(rows)) {
      split_row(row + 1, odd);
    } else {
      std::fill_n(odd, padded_cols, 0);
    }
    if constexpr (std::is_same_v<Codes, E2M1Codes>) {
      for (int64_t column = 0; column < cols; ++column) Codes::mix(even[column], odd[column]);
    }
    for (int64_t column = 0; column < cols; column += kStepCols) {
      uint16_t* step = step_at<L>(slab, column);
      write_plane<Codes, typename Codes::Low>(even + column, odd + column, row / 2, step);
      write_plane<Codes, typename Codes::High>(even + column, odd + column, row / 2, step);
    }
  }
}

template <VectorFormat F>
void pack(int64_t cols, Rows rows, uint16_t* slab, float* row_scales) {
  using L = Layout<typename F::Encoding>;
  const int64_t blocks = cols / F::kValues;
  for (int row = 0; row < std::ssize(rows); ++row) {
    Peak peak;
    for (int64_t b = 0; b < blocks; ++b) peak.add(F::d_of(load_block<F>(rows[row], b)).to_float());
    const float gain = peak.gain(15);
    row_scales[row] = 1 / (gain * L::unit(row));
    for (int64_t b = 0; b < blocks; ++b) {
      VectorParts parts = F::split(load_block<F>(rows[row], b));
      parts.d = scaled(parts.d, gain);
      L::write(tile_at<L>(slab, b * F::kValues), row, parts);
    }
  }
}

template <class F>
concept ByteCoded = (sizeof(typename F::Block) == 1);

template <ByteCoded F>
void pack(int64_t cols, Rows rows, uint16_t* slab, float* row_scales) {
  using L = Layout<typename F::Encoding>;
  for (int row = 0; row < std::ssize(rows); ++row) {
    row_scales[row] = 1;
    for (int64_t first = 0; first < cols; first += kStepCols) {
      std::array<uint16_t, kStepCols / 2> pairs{};
      std::memcpy(pairs.data(), rows[row] + first, std::min<int64_t>(kStepCols, cols - first));
      uint16_t* step = step_at<L>(slab, first);
#pragma GCC unroll 32
      for (int i = 0; i < kStepCols / 2; ++i) step[L::pair_index(row, 2 * i)] = pairs[i];
    }
  }
}

template <class F>
void pack(int64_t cols, Rows rows, uint16_t* slab, float* row_scales) {
  using L = Layout<typename F::Encoding>;
  constexpr size_t kBytes = sizeof(typename F::Block);
  for (int row = 0; row < std::ssize(rows); ++row) {
    Peak peak;
    if constexpr (L::kHasGain) {
      for (int64_t column = 0; column < cols; ++column) {
        float value = 0;
        decode_block<F>(load_block<F>(rows[row], column), &value);
        peak.add(value);
      }
    }
    const float gain = peak.gain(14);  // One short of the top, where rounding could overflow.
    row_scales[row] = 1 / gain;
    for (int64_t first = 0; first < cols; first += kStepCols) {
      uint16_t* step = step_at<L>(slab, first);
      for (int i = 0; i < std::min<int64_t>(kStepCols, cols - first); ++i) {
        std::memcpy(step + L::index(row, i) * (kBytes / 2), rows[row] + (first + i) * kBytes,
                    kBytes);
      }
      if constexpr (L::kHasGain) step[L::kValueBytes / 2 + row] = BFloat16::from_float(gain).bits;
    }
  }
}

/// Adds a row's outer scales to its packed slab, and returns the factor of its row scale.
template <class E>
float pack_outer_scales(std::span<const float> scales, uint16_t* slab, int row) {
  using L = Layout<E>;
  if constexpr (kOuterScaleCols<E> == kWholeRow) {
    return scales[0];
  } else {
    Peak peak;
    for (const float scale : scales) peak.add(scale);
    const float gain = peak.gain(L::kScaleExponent);
    for (int g = 0; g < std::ssize(scales); ++g) {
      const float lifted = scales[g] * gain;
      uint16_t* header = tile_at<L>(slab, int64_t{g} * kOuterScaleCols<E>);
      std::memcpy(header + L::scale_index(row, g % L::kGroups), &lifted, sizeof(lifted));
    }
    return 1 / gain;
  }
}

template <class F>
typename F::Block read_block(const uint16_t* slab, int row, int64_t first_column, float row_scale) {
  using L = Layout<typename F::Encoding>;
  const uint16_t* tile = tile_at<L>(slab, first_column);
  const int first = static_cast<int>(first_column % kTileCols);
  if constexpr (VectorFormat<F>) {
    VectorParts parts = L::read(tile, row);
    parts.d = scaled(parts.d, row_scale * L::unit(row));
    return F::join(parts);
  } else if constexpr (ScalarFormat<F>) {
    constexpr int kGroupCols = F::Encoding::kGroupValues;
    Parts<F::kValues> parts;
    for (int i = 0; i < F::kValues; ++i) {
      parts.code[i] = L::Codes::read(step_at<L>(tile, first + i), row, (first + i) % kStepCols);
      if (i % kGroupCols != 0) continue;
      const GroupScales scales = L::scales(tile, row, first + i, row_scale);
      parts.d = scaled(scales.d, row_scale * L::unit(row));
      parts.m = scaled(scales.m, row_scale * L::unit(row));
      parts.scale[i / kGroupCols] = static_cast<int8_t>(scales.scale);
      parts.min[i / kGroupCols] = static_cast<uint16_t>(scales.min);
    }
    return F::join(parts);
  } else {
    return L::stored(tile, row, first);
  }
}

}  // namespace

void pack_slab(Format format, int64_t cols, Rows rows, const float* outer_scales, uint16_t* slab,
               float* row_scales) {
  std::fill_n(slab, shape_of(format).slab_bytes(cols) / 2, 0);
  std::fill_n(row_scales, kSlabRows, 0.0F);
  visit_format(format, [&]<class F>(F) {
    pack<F>(cols, rows, slab, row_scales);
    if constexpr (OuterScaledFormat<F>) {
      const auto count = static_cast<size_t>(count_outer_scales<F>(cols));
      for (int row = 0; row < std::ssize(rows); ++row) {
        row_scales[row] *=
            pack_outer_scales<typename F::Encoding>({outer_scales + row * count, count}, slab, row);
      }
    }
  });
}

void unpack_slab(Format format, int64_t cols, const uint16_t* slab, const float* row_scales,
                 std::span<std::byte* const> rows, float* outer_scales) {
  visit_format(format, [&]<class F>(F) {
    for (int row = 0; row < std::ssize(rows); ++row) {
      for (int64_t b = 0; b < cols / F::kValues; ++b) {
        store_block<F>(rows[row], b, read_block<F>(slab, row, b * F::kValues, row_scales[row]));
      }
      if constexpr (OuterScaledFormat<F>) {
        using L = Layout<typename F::Encoding>;
        for (int64_t column = 0; column < cols; column += kOuterScaleCols<typename F::Encoding>) {
          *outer_scales++ = L::outer_scale(tile_at<L>(slab, column), row,
                                           static_cast<int>(column % kTileCols), row_scales[row]);
        }
      }
    }
  });
}

}  // namespace qmill::tiled
