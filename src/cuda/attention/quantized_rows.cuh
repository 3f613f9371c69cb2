// Writing heads into a quantized cache, and reading them back as bf16.
#pragma once

#include "cuda/attention/code_tile.cuh"
#include "cuda/attention/elements.cuh"
#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/forget.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/tile/swizzled_tile.cuh"

namespace qmill::attn {

/// A warp quantizes `head`, in shared memory, into `slot` of the `kv::Group` at `group`, unless
/// that is null.
template <int Dim>
__device__ void quantize_head(const float* head, kv::Group layout, int channels, float fixed_scale,
                              std::byte* group, int slot) {
  const int lane = threadIdx.x % 32;
  const auto pair_at = [&](int channel) { return reinterpret_cast<const float2&>(head[channel]); };
  const auto larger = [](float2 x) {
    return max(kv::magnitude_bits(x.x), kv::magnitude_bits(x.y));
  };
  uint32_t largest = 0;
#pragma unroll
  for (int col = 0; col < Dim; col += 64) largest = max(largest, larger(pair_at(col + 2 * lane)));
  const float scale =
      kv::head_scale(layout.type, __uint_as_float(ptx::redux_max(largest)), fixed_scale);
  auto* bytes = reinterpret_cast<uint8_t*>(group);
  if (bytes != nullptr && lane == 0) reinterpret_cast<float&>(bytes[layout.scale(slot)]) = scale;

#pragma unroll 1
  for (int channel = 2 * lane; channel < Dim; channel += 64) {
    const float2 x = pair_at(channel);
    const bool writes = bytes != nullptr && channel < channels;
    const unsigned block = channel / kv::kBlockChannels;
    float unit = scale;
    if (layout.type == KvType::kNvfp4) {
      uint32_t top = larger(x);
#pragma unroll
      for (int step = 1; step < kv::kBlockChannels / 2; step *= 2) {
        top = max(top, __shfl_xor_sync(kAllLanes, top, step));
      }
      const uint32_t code = kv::encode_block_scale(__uint_as_float(top), scale);
      if (writes) bytes[layout.block_scale(slot, block)] = code;
      unit *= kv::E4M3::decode(code);
    }
    const uint32_t first = kv::encode(layout.type, x.x, unit);
    const uint32_t second = kv::encode(layout.type, x.y, unit);
    if (writes && layout.type == KvType::kNvfp4) {
      bytes[layout.codes(slot, block) + lane % 8] = first | second << 4;
    } else if (writes) {
      reinterpret_cast<uint16_t&>(bytes[layout.codes(slot, block) + lane % 8 * 2]) =
          first | second << 8;
    }
  }
}

/// 16 channels of a quantized head on their way from the cache to a tile. Until loaded, they are
/// zeros.
class QuantizedBlock {
 public:
  template <KvType Type>
  __device__ void load(const std::byte* codes, const std::byte* block_scale) {
    if constexpr (Type == KvType::kNvfp4) {
      reinterpret_cast<uint2&>(words_) = __ldcg(reinterpret_cast<const uint2*>(codes));
      words_[2] = __ldcg(reinterpret_cast<const uint8_t*>(block_scale));
    } else {
      reinterpret_cast<uint4&>(words_) = __ldcg(reinterpret_cast<const uint4*>(codes));
    }
  }

  /// The first or the second eight channels.
  template <KvType Type>
  __device__ uint4 decode(int half, float scale) const {
    if constexpr (Type == KvType::kNvfp4)
      scale *= __uint_as_float(words_[2] << 20 & 0x07F00000) * kE4M3Rebias;
    const uint32_t unit = narrow_pair<nv_bfloat16>({scale, scale});
    uint2 low, high;
    if constexpr (Type == KvType::kNvfp4) {
      const uint32_t word = words_[half];
      low = from_e2m1(word & 0x77777777, ptx::prmt(word << 4, word, 0x5140));
      high = from_e2m1((word & 0x77777777) >> 16, ptx::prmt(word << 4, word, 0x7362));
    } else {
      low = from_bytes<Type>(words_[2 * half]);
      high = from_bytes<Type>(words_[2 * half + 1]);
    }
    return {multiply(low.x, unit), multiply(low.y, unit), multiply(high.x, unit),
            multiply(high.y, unit)};
  }

 private:
  /// Corrects an E4M3 exponent that has been put in the place of an fp32 or bf16 one.
  static constexpr float kE4M3Rebias = 0x1p120F;

  __device__ static uint32_t multiply(uint32_t a, uint32_t b) {
    const auto product =
        __hmul2(reinterpret_cast<const nv_bfloat162&>(a), reinterpret_cast<const nv_bfloat162&>(b));
    return reinterpret_cast<const uint32_t&>(product);
  }

  /// Converts two codes, each sign-extended to 16 bits, to a pair of bf16.
  template <KvType Type>
  __device__ static uint32_t from_extended(uint32_t codes) {
    if constexpr (Type == KvType::kFp8) {
      return multiply(codes << 4 & 0x87F087F0,
                      narrow_pair<nv_bfloat16>({kE4M3Rebias, kE4M3Rebias}));
    } else {
      // The value is 128 plus the low seven bits, minus 128, or minus 256 if the top bit is set.
      const uint32_t sum = ptx::lop3_and_or(codes, 0x007F007F, 0x43004300);
      const uint32_t bias = ptx::lop3_and_or(codes, 0x00800080, 0x43004300);
      const auto value = __hsub2(reinterpret_cast<const nv_bfloat162&>(sum),
                                 reinterpret_cast<const nv_bfloat162&>(bias));
      return reinterpret_cast<const uint32_t&>(value);
    }
  }

  template <KvType Type>
  __device__ static uint2 from_bytes(uint32_t word) {
    return {from_extended<Type>(ptx::prmt(word, 0, 0x9180)),
            from_extended<Type>(ptx::prmt(word, 0, 0xB3A2))};
  }

  /// Four codes, whose magnitudes are the low nibbles of `magnitudes` and whose signs are the top
  /// bits of the bytes of `signs`. The tables hold the bytes of the eight magnitudes as bf16.
  __device__ static uint2 from_e2m1(uint32_t magnitudes, uint32_t signs) {
    const uint32_t low = ptx::prmt(0xC0800000, 0xC0804000, magnitudes);
    const uint32_t high = ptx::prmt(0x3F3F3F00, 0x40404040, magnitudes) | (signs & 0x80808080);
    return {ptx::prmt(low, high, 0x5140), ptx::prmt(low, high, 0x7362)};
  }

  alignas(16) uint32_t words_[4] = {};  ///< The codes. NVFP4 has its block scale in the third.
};

/// A thread's part of a tile while it passes from a quantized cache through registers. Each of
/// `Threads` threads takes one row, and of that `Blocks` blocks at a time.
template <int Threads, int Rows, int Blocks>
class QuantizedRun {
 public:
  /// The blocks of a row that all threads together take at a time.
  static constexpr int kSpan = Blocks * Threads / Rows;

  /// Starts reading the blocks from `done` on. `first` starts a `kv::Group`; the rows from `rows`
  /// on are not read, and become zeros.
  __device__ QuantizedRun(const HeadRows& source, const std::byte* first, int rows, int done) {
    ptx::forget(thread_);
    const unsigned slot = row() % kv::Group::kTokens;
    const std::byte* group = first + (row() - slot) * static_cast<unsigned>(source.token_stride);
    const int blocks_left =
        static_cast<int>(row()) < rows ? source.dim / kv::kBlockChannels - block(done, 0) : 0;
    if (blocks_left > 0)
      scale_ = __ldcg(reinterpret_cast<const float*>(group + kv::Group::scale(slot)));
    const auto load = [&]<KvType Type>() {
      constexpr kv::Group kLayout{Type};
      const std::byte* codes = group + kLayout.codes(slot, block(done, 0));
      const std::byte* block_scales = group + kLayout.block_scale(slot, block(done, 0));
#pragma unroll
      for (int i = 0; i < Blocks; ++i) {
        const int offset = i * kStep * static_cast<int>(kLayout.block_bytes());
        if (i * kStep < blocks_left)
          blocks_[i].template load<Type>(codes + offset, block_scales + offset);
      }
    };
    if (source.encoding == KvType::kNvfp4) {
      load.template operator()<KvType::kNvfp4>();
    } else {
      load.template operator()<KvType::kInt8>();  // FP8 is laid out alike.
    }
  }

  template <int Dim>
  __device__ void store(cuda::SwizzledTile<Rows, Dim>& tile, KvType type, int done) const {
    with_encoding(type, [&]<KvType Type>() {
#pragma unroll
      for (int i = 0; i < 2 * Blocks; ++i) {
        tile.chunk(row(), 2 * block(done, i / 2) + i % 2) =
            blocks_[i / 2].template decode<Type>(i % 2, scale_);
      }
    });
  }

 private:
  static constexpr int kStep = Threads / Rows;

  __device__ unsigned row() const { return thread_ % Rows; }
  __device__ int block(int done, int i) const {
    return done + i * kStep + thread_ % Threads / Rows;
  }

  unsigned thread_ = threadIdx.x;
  QuantizedBlock blocks_[Blocks];
  float scale_ = 0;
};

}  // namespace qmill::attn
