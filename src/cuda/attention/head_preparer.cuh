// Takes heads from the projection's output to what attention reads: normed, rotated and rounded.
#pragma once

#include "cuda/attention/elements.cuh"

namespace qmill::cuda::attention {

/// The heads that belong to one KV head are numbered: its key, its value, then its queries.
inline constexpr int kKeyMember = 0;
inline constexpr int kValueMember = 1;
inline constexpr int kFirstQueryMember = 2;

/// A warp prepares a head. Each lane holds whole pairs, whichever channels they join, so rotating
/// needs no exchange. Channels from `head_dim` up to `Dim` come out as zeros.
template <class T, int Dim>
class HeadPreparer {
 public:
  static constexpr int kPairs = Dim / 64;

  /// A lane's elements as they were read. Converting them later lets several reads overlap.
  struct Bits {
    uint32_t pairs[kPairs][2];
  };

  /// Reads only the model's constants.
  __device__ explicit HeadPreparer(const Params& params) : p_(params) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int pair = 32 * i + threadIdx.x % 32;
      const auto [first, second] = pair_channels(p_.pairing, p_.rotated_pairs, pair);
      channels_[i][0] = first;
      channels_[i][1] = second;
      frequencies_[i] = pair < p_.rotated_pairs ? p_.frequencies[pair] : RopeFrequency{};
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        query_weights_[i][j] = weight(p_.query_norm, channels_[i][j]);
        key_weights_[i][j] = weight(p_.key_norm, channels_[i][j]);
      }
    }
  }

  __device__ void set_position(int position) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      __sincosf(frequencies_[i].radians_at(position), &sin_[i], &cos_[i]);
  }

  __device__ Bits read(int row, int kv_head, int member) const {
    const int head = member >= kFirstQueryMember
                         ? kv_head * p_.group + member - kFirstQueryMember
                         : p_.cache.kv_heads * (p_.group + member) + kv_head;
    const int64_t start = row * p_.qkv.stride + head * p_.head_dim;
    return p_.qkv.type == DType::kF32 ? gather(static_cast<const uint32_t*>(p_.qkv.data) + start)
                                      : gather(static_cast<const uint16_t*>(p_.qkv.data) + start);
  }

  /// Calls `write(channel, bits)` with each of the lane's elements, as a T.
  template <class Write>
  __device__ void finish(const Bits& bits, int member, Write write) const {
    float x[kPairs][2];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      x[i][0] = to_float(p_.qkv.type, bits.pairs[i][0]);
      x[i][1] = to_float(p_.qkv.type, bits.pairs[i][1]);
    }
    if (member != kValueMember) {
      const bool key = member == kKeyMember;
      if ((key ? p_.key_norm : p_.query_norm) != nullptr) normalize(x, key);
      rotate(x);
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const uint32_t pair = pack<T>(x[i][0], x[i][1]);
      write(channels_[i][0], static_cast<uint16_t>(pair));
      write(channels_[i][1], static_cast<uint16_t>(pair >> 16));
    }
  }

 private:
  __device__ float weight(const float* weights, int channel) const {
    return weights != nullptr && channel < p_.head_dim ? weights[channel] : 0;
  }

  template <class Word>
  __device__ Bits gather(const Word* head) const {
    Bits bits;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        bits.pairs[i][j] = channels_[i][j] < p_.head_dim ? head[channels_[i][j]] : 0;
      }
    }
    return bits;
  }

  __device__ void normalize(float (&x)[kPairs][2], bool key) const {
    float squares = 0;
#pragma unroll
    for (const auto& pair : x) squares += pair[0] * pair[0] + pair[1] * pair[1];
#pragma unroll
    for (int step = 16; step > 0; step /= 2) squares += __shfl_xor_sync(kAllLanes, squares, step);
    const float factor = rsqrtf(__fdividef(squares, p_.head_dim) + p_.norm_eps);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j)
        x[i][j] *= factor * (key ? key_weights_[i][j] : query_weights_[i][j]);
    }
  }

  __device__ void rotate(float (&x)[kPairs][2]) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float first = x[i][0];
      x[i][0] = first * cos_[i] - x[i][1] * sin_[i];
      x[i][1] = x[i][1] * cos_[i] + first * sin_[i];
    }
  }

  const Params& p_;
  int channels_[kPairs][2];
  RopeFrequency frequencies_[kPairs];
  float query_weights_[kPairs][2];
  float key_weights_[kPairs][2];
  float sin_[kPairs];
  float cos_[kPairs];
};

/// Where the key or value of `position` goes, or null if the cache lacks `page`.
__device__ inline uint16_t* cache_slot(const CacheLayout& cache, int member, int page, int kv_head,
                                       int position) {
  if (!cache.has(page)) return nullptr;
  return (member == kKeyMember ? cache.keys : cache.values) + cache.offset(page, kv_head, position);
}

}  // namespace qmill::cuda::attention
