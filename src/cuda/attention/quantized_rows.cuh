// Writing heads into a quantized cache, and reading them back as bf16.
#pragma once

#include <cuda_fp8.h>

#include "cuda/attention/elements.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/tile/swizzled_tile.cuh"

namespace qmill::attn {

/// A warp quantizes `head`, in shared memory, into `slot` of the `kv::Group` at `group`, unless
/// that is null. It calls `echo(channel, pair)` with each two channels as they will be read back.
template <int Dim, class Echo>
__device__ void quantize_head(const float* head, kv::Group layout, float fixed_scale,
                              std::byte* group, int slot, Echo echo) {
  const int lane = threadIdx.x % 32;
  const auto pair_at = [&](int channel) { return reinterpret_cast<const float2&>(head[channel]); };
  const auto larger = [](float2 x) {
    return max(kv::magnitude_bits(x.x), kv::magnitude_bits(x.y));
  };
  uint32_t largest = 0;
#pragma unroll
  for (int col = 0; col < Dim; col += 64) largest = max(largest, larger(pair_at(col + 2 * lane)));
  const float scale = kv::head_scale(
      layout.type, __uint_as_float(__reduce_max_sync(kAllLanes, largest)), fixed_scale);
  auto* bytes = reinterpret_cast<uint8_t*>(group);
  if (bytes != nullptr && lane == 0) reinterpret_cast<float&>(bytes[layout.scale(slot)]) = scale;

#pragma unroll 1
  for (int channel = 2 * lane; channel < Dim; channel += 64) {
    const float2 x = pair_at(channel);
    const bool writes = bytes != nullptr && channel < layout.channels;
    float unit = scale;
    if (layout.type == KvType::kNvfp4) {
      uint32_t block = larger(x);
#pragma unroll
      for (int step = 1; step < kv::kBlockChannels / 2; step *= 2) {
        block = max(block, __shfl_xor_sync(kAllLanes, block, step));
      }
      const uint32_t code = kv::encode_block_scale(__uint_as_float(block), scale);
      if (writes) bytes[layout.block_scale(slot, channel / kv::kBlockChannels)] = code;
      unit *= kv::E4M3::decode(code);
    }
    const uint32_t first = kv::encode(layout.type, x.x, unit);
    const uint32_t second = kv::encode(layout.type, x.y, unit);
    if (writes && layout.type == KvType::kNvfp4) {
      bytes[layout.codes(slot, channel)] = first | second << 4;
    } else if (writes) {
      reinterpret_cast<uint16_t&>(bytes[layout.codes(slot, channel)]) = first | second << 8;
    }
    echo(channel, pack<nv_bfloat16>(kv::decode(layout.type, first) * unit,
                                    kv::decode(layout.type, second) * unit));
  }
}

/// 16 channels of a quantized head on their way from the cache to a tile.
class QuantizedBlock {
 public:
  /// Starts reading. Unless `valid`, nothing is read and the channels are zeros.
  template <KvType Type>
  __device__ void load(const std::byte* group, int channels, unsigned slot, unsigned block,
                       bool valid) {
    const kv::Group layout{Type, channels};
    *this = {};
    if (!valid) return;
    const std::byte* codes =
        group + layout.codes(slot, 0) + layout.codes(0, kv::kBlockChannels) * block;
    scale_ = __ldcg(reinterpret_cast<const float*>(group + layout.scale(slot)));
    if constexpr (Type == KvType::kNvfp4) {
      reinterpret_cast<uint2&>(words_) = __ldcg(reinterpret_cast<const uint2*>(codes));
      words_[2] = __ldcg(reinterpret_cast<const uint8_t*>(group + layout.block_scale(slot, block)));
    } else {
      reinterpret_cast<uint4&>(words_) = __ldcg(reinterpret_cast<const uint4*>(codes));
    }
  }

  template <KvType Type, int Rows, int Dim>
  __device__ void store(cuda::SwizzledTile<Rows, Dim>& tile, unsigned row, unsigned block) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint2 low, high;
      if constexpr (Type == KvType::kNvfp4) {
        const uint32_t word = words_[half];
        const auto unit = __float2bfloat162_rn(from_e4m3(words_[2]).x * scale_);
        low = from_e2m1(word & 0x77777777, __byte_perm(word << 4, word, 0x5140), unit);
        high = from_e2m1((word & 0x77777777) >> 16, __byte_perm(word << 4, word, 0x7362), unit);
      } else {
        low = from_bytes<Type>(words_[2 * half]);
        high = from_bytes<Type>(words_[2 * half + 1]);
      }
      tile.chunk(row, 2 * block + half) = {low.x, low.y, high.x, high.y};
    }
  }

 private:
  /// The two codes in the low half of `word`.
  __device__ static float2 from_e4m3(uint32_t word) {
    return __half22float2(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(word), __NV_E4M3));
  }

  template <KvType Type>
  __device__ uint2 from_bytes(uint32_t word) const {
    float2 low, high;
    if constexpr (Type == KvType::kFp8) {
      low = from_e4m3(word);
      high = from_e4m3(word >> 16);
    } else {
      // A byte in the last place of 2^23 adds its unsigned value.
      const auto value = [biased = word ^ 0x80808080](int byte) {
        return __uint_as_float(__byte_perm(biased, 0x4B000000, 0x7440 + byte)) - (0x1p23F + 128);
      };
      low = {value(0), value(1)};
      high = {value(2), value(3)};
    }
    return {pack<nv_bfloat16>(low.x * scale_, low.y * scale_),
            pack<nv_bfloat16>(high.x * scale_, high.y * scale_)};
  }

  /// Four codes, whose magnitudes are the low nibbles of `magnitudes` and whose signs are the top
  /// bits of the bytes of `signs`. The tables hold the bytes of the eight magnitudes as bf16.
  __device__ static uint2 from_e2m1(uint32_t magnitudes, uint32_t signs, nv_bfloat162 unit) {
    const uint32_t low = ptx::prmt(0xC0800000, 0xC0804000, magnitudes);
    const uint32_t high = ptx::prmt(0x3F3F3F00, 0x40404040, magnitudes) | (signs & 0x80808080);
    const auto scaled = [&](uint32_t bits) {
      const nv_bfloat162 product = __hmul2(reinterpret_cast<const nv_bfloat162&>(bits), unit);
      return reinterpret_cast<const uint32_t&>(product);
    };
    return {scaled(__byte_perm(low, high, 0x5140)), scaled(__byte_perm(low, high, 0x7362))};
  }

  alignas(16) uint32_t words_[4] = {};  ///< The codes. NVFP4 has its block scale in the third.
  float scale_ = 0;
};

/// `Threads` threads fill `tile` from the first `rows` slots at `first`, which starts a
/// `kv::Group`, and the rest with zeros. Each has `Batch` blocks in flight.
template <int Threads, int Batch, int Rows, int Dim>
__device__ void dequantize(cuda::SwizzledTile<Rows, Dim>& tile, const HeadRows& source,
                           const std::byte* first, int rows, unsigned thread) {
  // Eight neighbours cover two rows of one panel, so that their stores meet in no bank.
  constexpr int kRowStep = Threads * kv::kBlockChannels / Dim;
  const unsigned block = thread / 8 % (Dim / 64) * 4 + thread % 4;
  const unsigned top = thread / (Dim / 8) * 2 + thread / 4 % 2;
  if (block * kv::kBlockChannels >= source.dim) rows = 0;
  const auto fill = [&]<KvType Type>() {
#pragma unroll 1
    for (unsigned done = 0; done < Rows; done += Batch * kRowStep) {
      QuantizedBlock blocks[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        const unsigned row = done + i * kRowStep + top;
        const unsigned slot = row % kv::Group::kTokens;
        blocks[i].template load<Type>(
            first + (row - slot) * static_cast<unsigned>(source.token_stride), source.dim, slot,
            block, static_cast<int>(row) < rows);
      }
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        blocks[i].template store<Type>(tile, done + i * kRowStep + top, block);
    }
  };
  if (source.encoding == KvType::kInt8) {
    fill.template operator()<KvType::kInt8>();
  } else if (source.encoding == KvType::kFp8) {
    fill.template operator()<KvType::kFp8>();
  } else {
    fill.template operator()<KvType::kNvfp4>();
  }
}

}  // namespace qmill::attn
