// Takes heads from the projection's output to what attention reads: normed, rotated and rounded.
#pragma once

#include "cuda/attention/quantized_rows.cuh"
#include "plan/attention/row_pass.h"

namespace qmill::attn {

/// A warp prepares a head. Each lane holds whole pairs, whichever channels they join, so rotating
/// needs no exchange. Channels from the head's size up to `Dim` come out as zeros.
template <int Dim>
class HeadPreparer {
 public:
  static constexpr int kPairs = Dim / 64;

  /// A lane's elements as they were read. Converting them later lets several reads overlap.
  struct Bits {
    uint32_t pairs[kPairs][2];
  };
  struct Head {
    float pairs[kPairs][2];
  };

  /// Reads only the model's constants.
  __device__ HeadPreparer(const Problem& problem, const Preparation& preparation)
      : p_(problem), steps_(preparation) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const auto [first, second] = pair_channels(steps_.pairing, steps_.rotated_pairs, pair(i));
      channels_[i][0] = first;
      channels_[i][1] = second;
      frequencies_[i] = rotates(i) ? steps_.frequencies[pair(i)] : RopeFrequency{};
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        query_weights_[i][j] = weight(steps_.query_norm, channels_[i][j]);
        key_weights_[i][j] = weight(steps_.key_norm, channels_[i][j]);
      }
    }
  }

  __device__ void set_position(int row, int position) {
    query_factor_ = steps_.query_factor(position);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      __sincosf(steps_.radians(frequencies_[i], pair(i), row, position), &sin_[i], &cos_[i]);
      sin_[i] = rotates(i) ? sin_[i] * steps_.amplitude : 0;
      cos_[i] = rotates(i) ? cos_[i] * steps_.amplitude : 1;
    }
  }

  /// With the pass's own frequencies and table.
  __device__ void set_position(const RowPass& pass, const TokenPlace& place, int row) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (pass.frequencies != nullptr && rotates(i))
        frequencies_[i] = pass.own_frequency(place.sequence.index, pair(i));
    }
    set_position(row, place.position);
    if (pass.table == nullptr) return;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (const float* entry = rotates(i) ? pass.table_entry(place, row, pair(i)) : nullptr) {
        cos_[i] = entry[0];
        sin_[i] = entry[1];
      }
    }
  }

  __device__ const std::byte* source(int row, int kv_head, int member) const {
    return p_.queries.row(row, 0, qkv_head(p_, kv_head, member));
  }

  __device__ Bits read(const std::byte* head) const {
    return p_.queries.type == DType::kF32 ? gather(reinterpret_cast<const uint32_t*>(head))
                                          : gather(reinterpret_cast<const uint16_t*>(head));
  }

  __device__ Head widen(const Bits& bits) const {
    Head head;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) head.pairs[i][j] = to_float(p_.queries.type, bits.pairs[i][j]);
    }
    return head;
  }

  /// Calls `body(channel, value)` with each of the lane's elements below the channel `end`.
  template <class Body>
  __device__ void for_each(Head& head, int end, Body body) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        if (channels_[i][j] < end) body(channels_[i][j], head.pairs[i][j]);
      }
    }
  }

  // The steps of a query or a key, in their order. Each does nothing unless the call asks for it.

  __device__ void normalize(Head& head, bool key) const {
    if ((key ? steps_.key_norm : steps_.query_norm) == nullptr) return;
    auto& x = head.pairs;
    float factor = rsqrtf(mean_square(head) + steps_.norm_eps);
    if (factor == 0) {  // The squares overflowed.
      constexpr float kShrink = 0x1p-70F;
      for_each(head, Dim, [](int, float& value) { value *= kShrink; });
      factor = rsqrtf(mean_square(head) + steps_.norm_eps * kShrink * kShrink);
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j)
        x[i][j] *= factor * (key ? key_weights_[i][j] : query_weights_[i][j]);
    }
  }

  __device__ void rotate(Head& head, bool key) const {
    auto& x = head.pairs;
    const float factor = key ? 1 : query_factor_;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float first = x[i][0];
      x[i][0] = factor * (first * cos_[i] - x[i][1] * sin_[i]);
      x[i][1] = factor * (x[i][1] * cos_[i] + first * sin_[i]);
    }
  }

  /// The Hadamard transform.
  __device__ void mix(Head& head) const {
    if (steps_.mixed_pairs == 0) return;
    auto& x = head.pairs;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (rotates(i)) butterfly(x[i][0], x[i][1]);
    }
#pragma unroll 1
    for (int distance = 1; distance < min(steps_.mixed_pairs, 32); distance *= 2) {
      const bool second = (threadIdx.x & distance) != 0;
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) {
        float& own = x[i / 2][i % 2];
        const float other = __shfl_xor_sync(kAllLanes, own, distance);
        if (rotates(i / 2)) own = second ? butterfly(other, own, -1) : butterfly(own, other, 1);
      }
    }
#pragma unroll
    for (int step = 1; step < kPairs; step *= 2) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        if ((i & step) != 0 || 32 * step >= steps_.mixed_pairs || !rotates(i)) continue;
        butterfly(x[i][0], x[i | step][0]);
        butterfly(x[i][1], x[i | step][1]);
      }
    }
  }

  /// Calls `write(channel, bits)` with each of the lane's elements, as f16 or bf16.
  template <class Write>
  __device__ void round(const Head& head, DType type, Write write) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const uint32_t bits = pack(type, head.pairs[i][0], head.pairs[i][1]);
      write(channels_[i][0], static_cast<uint16_t>(bits));
      write(channels_[i][1], static_cast<uint16_t>(bits >> 16));
    }
  }

  /// Quantizes a key or value into the cache, unless that lacks `page`. `staging` is the warp's
  /// own shared memory; `echo` is as for `quantize_head`.
  template <class Echo>
  __device__ void quantize(const Head& head, int member, int page, int position, int kv_head,
                           float (&staging)[Dim], Echo echo) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) staging[channels_[i][j]] = head.pairs[i][j];
    }
    __syncwarp();
    const HeadRows& cache = member == kKeyMember ? p_.keys : p_.values;
    const int token = p_.batch.key_token(position);
    quantize_head<Dim>(staging, {cache.encoding}, cache.dim, steps_.fixed_scales[member],
                       cache.has(page) ? cache.group(page, token, kv_head) : nullptr,
                       token % kv::Group::kTokens, echo);
  }

  /// Where a 16-bit cache has the key or value of `position`, or null if it lacks `page`.
  __device__ uint16_t* cache_row(int member, int page, int position, int kv_head) const {
    const HeadRows& cache = member == kKeyMember ? p_.keys : p_.values;
    if (!cache.has(page)) return nullptr;
    return reinterpret_cast<uint16_t*>(cache.row(page, position & (kPageTokens - 1), kv_head));
  }

 private:
  __device__ static int pair(int i) { return 32 * i + threadIdx.x % 32; }
  __device__ bool rotates(int i) const { return pair(i) < steps_.rotated_pairs; }

  __device__ float weight(const float* weights, int channel) const {
    return weights != nullptr && channel < p_.queries.dim ? weights[channel] : 0;
  }

  template <class Word>
  __device__ Bits gather(const Word* head) const {
    Bits bits;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        bits.pairs[i][j] = channels_[i][j] < p_.queries.dim ? head[channels_[i][j]] : 0;
      }
    }
    return bits;
  }

  /// The same in every lane.
  __device__ float mean_square(const Head& head) const {
    float squares = 0;
#pragma unroll
    for (const auto& pair : head.pairs) squares += pair[0] * pair[0] + pair[1] * pair[1];
    return __fdividef(cuda::warp_sum(squares), p_.queries.dim);
  }

  const Problem& p_;
  const Preparation& steps_;
  int channels_[kPairs][2];
  RopeFrequency frequencies_[kPairs];
  float query_weights_[kPairs][2];
  float key_weights_[kPairs][2];
  float sin_[kPairs];
  float cos_[kPairs];
  float query_factor_;
};

}  // namespace qmill::attn
