// A tile of a quantized KV cache in shared memory, in its stored layout, and its conversion to fp16
// mma operands. The conversion does not apply the heads' scales, which are left to the caller.
#pragma once

#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/half2.cuh"
#include "formats/kv_codes.h"

namespace qmill::attn {

/// Calls `body.operator()<Type>()` for a quantized `type`.
template <class Body>
__device__ __forceinline__ void with_encoding(KvType type, Body body) {
  if (type == KvType::kInt8) {
    body.template operator()<KvType::kInt8>();
  } else if (type == KvType::kFp8) {
    body.template operator()<KvType::kFp8>();
  } else {
    body.template operator()<KvType::kNvfp4>();
  }
}

// An operand's channels are permuted, so that each lane can unpack its codes without an exchange.

/// The column of the keys' operand that holds `channel`.
constexpr unsigned key_column(KvType type, unsigned channel) {
  if (type != KvType::kNvfp4) return (channel & ~14U) | (channel & 2) << 2 | (channel & 12) >> 1;
  return (channel & ~63U) | (channel & 8) << 2 | (channel & 3) << 3 | (channel & 48) >> 3 |
         (channel & 4) >> 2;
}

/// The channel in row `group + 8 * half` of the values' operand for the 16 rows from `row` on.
constexpr int value_channel(KvType type, int row, int group, int half) {
  if (type != KvType::kNvfp4) return row + 2 * group + half;
  return row / 64 * 64 + 8 * group + row % 64 / 8 + half;
}

/// What an operand must be multiplied by, besides its head's scale.
constexpr float operand_unit(KvType type) { return type == KvType::kNvfp4 ? 0x1p14F : 1; }

/// `Keys` quantized keys or values in shared memory. One warp fills the tile.
template <int Keys, int Dim>
class alignas(16) CodeTile {
 public:
  __device__ std::byte* group(int key) { return groups_[key / kSlots]; }

  /// Starts copying `rows` heads of `channels` codes. The other codes become zeros.
  __device__ void copy_async(KvType type, const std::byte* source, int64_t token_stride, int rows,
                             int channels) {
    const int bytes = kv::Group{type}.codes(0, channels / kv::kBlockChannels);
    const int slot = type == KvType::kNvfp4 ? 0 : lane() % kSlots;
    const int offset = 16 * lane();
#pragma unroll
    for (int key = 0; key < Keys; key += kSlots, source += kSlots * token_stride) {
      if (offset < kScaleBytes) ptx::cp_async(group(key) + offset, source + offset, key < rows);
      const int left = key + slot < rows ? bytes - offset : 0;
#pragma unroll
      for (int at = kScaleBytes; at < kGroupBytes; at += 16 * 32)
        ptx::cp_async(group(key) + offset + at, source + offset + at, at < left);
    }
  }

  /// One thread starts copying a full tile, and arrives at `barrier`. The padding after a
  /// head's channels keeps the zeros that `copy_async` gave them.
  __device__ void copy_bulk(const std::byte* source, int token_stride, ptx::Mbarrier* barrier,
                            ptx::CachePolicy policy) {
    const int bytes = kSlots * token_stride;
    ptx::mbarrier_arrive_expect_tx(barrier, Keys * token_stride);
#pragma unroll
    for (int key = 0; key < Keys; key += kSlots, source += bytes)
      ptx::cp_async_bulk(group(key), source, bytes, barrier, policy);
  }

  /// The scales of the lane's two keys among the eight from `key` on. An unused slot's may be NaN.
  __device__ float2 scales(int key) {
    return reinterpret_cast<const float2*>(group(key) + kv::Group::scale(key % kSlots))[lane() % 4];
  }

  /// The B operands of 16 columns from `col` on, for eight keys from `key` on and the next eight.
  template <KvType Type>
  __device__ void load_keys(uint32_t (&b)[4], int key, int col) {
    constexpr kv::Group kLayout{Type};
    if constexpr (Type == KvType::kNvfp4) {
      const int block = col / 64 * 4 + lane() % 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int slot = i / 2 * 8 + lane() / 4;
        const auto words = read<uint2>(key, kLayout.codes(slot, block));
        const uint32_t scale = read<uint8_t>(key, kLayout.block_scale(slot, block));
        b[i] = from_nibbles(col % 64 < 32 ? words.x : words.y, col % 32 / 8 + i % 2,
                            cuda::in_both_halves(scale));
      }
    } else {
      uint32_t words[2];
      ptx::ldmatrix_x2(words, group(key) + kLayout.codes(lane() % kSlots, col / 16));
#pragma unroll
      for (int i = 0; i < 4; ++i) b[i] = from_bytes<Type>(words[i / 2], i % 2);
    }
  }

  /// The A operand whose columns are 16 keys from `key` on, for the 16 rows from `row` on.
  template <KvType Type>
  __device__ void load_values(uint32_t (&a)[4], int key, int row) {
    constexpr kv::Group kLayout{Type};
    if constexpr (Type == KvType::kNvfp4) {
      const int block = row / 64 * 4 + lane() / 8;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int slot = i / 2 * 8 + lane() % 4 * 2;
        const auto word = [&](int next) {
          return read<uint32_t>(key, kLayout.codes(slot + next, block) + (lane() & 4));
        };
        const uint32_t scales = read<uint16_t>(key, kLayout.block_scale(slot, block));
        a[i] = from_nibbles(__byte_perm(word(0), word(1), row % 64 < 32 ? 0x5410 : 0x7632),
                            row % 32 / 8 + i % 2, __byte_perm(scales, 0, 0x4140));
      }
    } else {
      uint32_t words[2];  // Two channels of one key, then of the next.
      ptx::ldmatrix_x2_trans(words, group(key) + kLayout.codes(lane() % kSlots, row / 16));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        a[i] = from_bytes<Type>(__byte_perm(words[i / 2], 0, 0x3120), i % 2);
    }
  }

 private:
  static constexpr int kSlots = kv::Group::kTokens;
  static constexpr int kScaleBytes = kv::Group::scale(kSlots);
  static constexpr int kGroupBytes = kScaleBytes + kSlots * Dim;

  __device__ static int lane() { return threadIdx.x % 32; }

  template <class T>
  __device__ T read(int key, unsigned offset) {
    return *reinterpret_cast<const T*>(group(key) + offset);
  }

  /// The two codes in the low (0) or high (1) half of `word`.
  template <KvType Type>
  __device__ static uint32_t from_bytes(uint32_t word, int high) {
    if constexpr (Type == KvType::kFp8) return ptx::cvt_f16x2_e4m3x2(word >> 16 * high);
    // Between 1024 and 2048, the lowest bit of an fp16 is worth 1, so a byte put there is added to
    // 1024.
    const uint32_t biased =
        __byte_perm(word ^ 0x80808080, cuda::half2_bits(1024, 1024), high != 0 ? 0x5352 : 0x5150);
    return cuda::as_word(
        __hsub2(cuda::as_half2(biased), cuda::as_half2(cuda::half2_bits(1152, 1152))));
  }

  /// Nibble `index` of each half of `word`, times the E4M3 scale in that half of `scales`. With its
  /// bits in the lowest places of an fp16's exponent, a code reads as 2^-14 of its value. The
  /// product is exact.
  __device__ static uint32_t from_nibbles(uint32_t word, int index, uint32_t scales) {
    const uint32_t bytes = index % 2 == 0 ? ptx::lop3_select(word << 4, 0x80808080, word << 1)
                                          : ptx::lop3_select(word, 0x80808080, word >> 3);
    const uint32_t codes = (index < 2 ? bytes << 8 : bytes) & cuda::in_both_halves(0x8E00);
    const half2 factors = __hmul2(cuda::as_half2(scales << 7 & cuda::in_both_halves(0x3F80)),
                                  cuda::as_half2(cuda::half2_bits(256, 256)));
    return cuda::as_word(__hmul2(cuda::as_half2(codes), factors));
  }

  std::byte groups_[Keys / kSlots][kGroupBytes];
};

}  // namespace qmill::attn
