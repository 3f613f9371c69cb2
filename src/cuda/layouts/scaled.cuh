// The readers of formats/tiled/scaled_layouts.h.
#pragma once

#include <type_traits>

#include "cuda/layouts/tables.cuh"
#include "cuda/layouts/words.cuh"
#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/tile/floats.cuh"
#include "cuda/tile/half2.cuh"
#include "formats/tiled/layout.h"

namespace qmill::cuda {

template <class T, int ScaleCols>
class TileReader<ByteCodes<T, ScaleCols>> {
  using Layout = tiled::Layout<ByteCodes<T, ScaleCols>>;
  static constexpr int kGroups = Layout::kGroups;

 public:
  static constexpr tiled::Shape kShape = Layout::kShape;

  __device__ TileReader(const std::byte* header, int lane, SharedTable /*table*/) : lane_(lane) {
    if constexpr (kGroups > 0) {
      const auto words = Words<2 * kGroups>::load(header, lane / 4);
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        scales_[g] =
            narrow_pair<half>({__uint_as_float(words[2 * g]), __uint_as_float(words[2 * g + 1])});
      }
    }
  }

  __device__ void unpack(const std::byte* data, int step, StepFragments& fragments) const {
    const auto words = Words<8>::load_interleaved(data, lane_);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int column_pair = i / 2;
      const int odd = i % 2;
      uint32_t& pair = fragment_register(fragments, column_pair, odd);
      pair = widen(words[column_pair / 2 * 2 + odd], column_pair % 2);
      if constexpr (kGroups > 0) {
        const half2 scales = as_half2(scales_[step * tiled::kStepCols / ScaleCols]);
        pair = as_word(__hmul2(as_half2(pair), broadcast(scales, odd)));
      }
    }
  }

 private:
  /// The low or the high two codes of a word, as fp16.
  __device__ static uint32_t widen(uint32_t word, int high) {
    if constexpr (std::is_same_v<T, Float8>) {
      return ptx::cvt_f16x2_e4m3x2(word >> 16 * high);
    } else {
      // Between 1024 and 2048, the lowest bit of an fp16 is worth 1.
      constexpr uint32_t kBias = half2_bits(1024 + 128, 1024 + 128);
      const uint32_t raised = __byte_perm(word ^ 0x80808080, 0x64, high != 0 ? 0x4342 : 0x4140);
      return as_word(__hsub2(as_half2(raised), as_half2(kBias)));
    }
  }

  /// Each word has one group's scales for both rows, as fp16.
  uint32_t scales_[kGroups == 0 ? 1 : kGroups] = {};
  int lane_;
};

/// Each mma fragment holds one scale group, whose codes are one word in each lane.
template <>
class TileReader<format::NVFP4::Encoding> {
  using E = format::NVFP4::Encoding;
  using Layout = tiled::Layout<E>;

 public:
  static constexpr tiled::Shape kShape = Layout::kShape;

  __device__ TileReader(const std::byte* /*header*/, int lane, SharedTable /*table*/)
      : lane_(lane) {}

  __device__ void unpack(const std::byte* data, int /*step*/, StepFragments& fragments) const {
    read_codes(data, fragments);
#pragma unroll
    for (int group = 0; group < tiled::kStepFragments; ++group) {
      const half2 scales = group_scales(data, group);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t& pair = fragments[group][i];
        pair = as_word(__hmul2(as_half2(pair), broadcast(scales, i % 2)));
      }
    }
  }

  __device__ void unpack_levels(const std::byte* data, int /*step*/, StepLevels<E>& levels) const {
    constexpr float kLevel = Layout::Codes::kUnit / 2;  // A level is twice its code's value.
    constexpr uint32_t kToLevels = half2_bits(1 / kLevel, 1 / kLevel);
    // Between 1024 and 2048, the lowest bit of an fp16 is worth 1.
    constexpr uint32_t kBias = half2_bits(1024 + 128, 1024 + 128);
    StepFragments codes;
    read_codes(data, codes);
#pragma unroll
    for (int group = 0; group < tiled::kStepFragments; ++group) {
#pragma unroll
      for (uint32_t& pair : codes[group])
        pair = as_word(__hfma2(as_half2(pair), as_half2(kToLevels), as_half2(kBias)));
      const float2 scales = __half22float2(group_scales(data, group));
      levels.scales[group][0] = scales.x * kLevel;
      levels.scales[group][1] = scales.y * kLevel;
    }
    levels.pack(codes, 128);
  }

 private:
  __device__ void read_codes(const std::byte* data, StepFragments& fragments) const {
    constexpr uint32_t kHighCodes = in_both_halves(0x8E00);
    const auto words = Words<4>::load(data, lane_);
#pragma unroll
    for (int i = 0; i < 2 * tiled::kStepFragments; ++i) {
      const int odd = i % 2;
      uint32_t bytes = words[i / 2];
      if (odd != 0) bytes = ptx::lop3_select(bytes << 7, 0x80808080, bytes >> 3);
      fragments[i / 2][odd] = bytes << 8 & kHighCodes;
      fragments[i / 2][2 + odd] = bytes & kHighCodes;
    }
  }

  /// The scales of a group for both of the lane's rows, times `kScaleUnit`.
  __device__ half2 group_scales(const std::byte* data, int group) const {
    constexpr float kGain = Layout::Scales::kScaleUnit / Float8::kInHalf;
    constexpr uint32_t kGains = half2_bits(kGain, kGain);
    const uint32_t bytes = Words<2>::load(data + Layout::Codes::kBytes, lane_ / 4)[group / 2];
    const uint32_t bits = move_bits(bytes, 8 * (group % 2), 7) & in_both_halves(0x3F80);
    return __hmul2(as_half2(bits), as_half2(kGains));
  }

  int lane_;
};

}  // namespace qmill::cuda
