// Takes heads from the projection's output to what attention reads: normed, rotated and rounded.
#pragma once

#include "cuda/attention/quantized_rows.cuh"
#include "plan/attention/row_pass.h"

namespace qmill::attn {

/// `Lanes` neighbouring lanes prepare a head. Each lane holds consecutive RoPE pairs, with both
/// channels of each, so the rotation needs no shuffle. Channels from the head's size up to `Dim`
/// come out as zeros.
template <int Dim, int Lanes = 32>
class HeadPreparer {
 public:
  static constexpr int kPairs = Dim / 2 / Lanes;

  /// A lane's elements as they were read. Converting them later lets several reads overlap.
  struct Bits {
    uint32_t pairs[kPairs][2];
  };
  /// A lane's 16-bit elements can also be held as two runs of neighbouring channels. One access
  /// loads or stores a run.
  struct alignas(2 * kPairs < 4 ? 4 : 2 * kPairs) Run {
    uint32_t words[ceil_div(kPairs, 2)];
  };
  struct Runs {
    Run runs[2];
  };
  struct Head {
    float pairs[kPairs][2];
  };

  /// Reads only the model's constants, so it may precede `griddep_wait`.
  __device__ HeadPreparer(const Problem& problem, const Preparation& preparation)
      : p_(problem), steps_(preparation) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      frequencies_[i] = rotates(i) ? steps_.frequencies[pair(i)] : RopeFrequency{};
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

  /// Sets the position for `prepare_qkv`, which may bring its own frequencies or a table of angles.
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

  /// Whether the input's heads can be read as `Runs`.
  __device__ bool in_runs() const { return kPairs > 1 && p_.queries.aligned && has_runs(); }

  __device__ Runs read_runs(const std::byte* head) const {
    Runs own{};
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      if (run_start(j) < p_.queries.dim)
        own.runs[j] = *reinterpret_cast<const Run*>(head + 2 * run_start(j));
    }
    return own;
  }

  __device__ Head widen(const Runs& own) const {
    constexpr int kWords = sizeof(Run) / 4;
    Head head;
    const auto widen_as = [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const uint32_t pair =
            apart() ? halves_of(own.runs[0].words[i / 2], own.runs[1].words[i / 2], i % 2)
                    : own.runs[i / kWords].words[i % kWords];
        const float2 values = cuda::widen_pair<T>(pair);
        head.pairs[i][0] = values.x;
        head.pairs[i][1] = values.y;
      }
    };
    p_.queries.type == DType::kF16 ? widen_as(half{}) : widen_as(nv_bfloat16{});
    return head;
  }

  /// Calls `body(channel, value)` with each of the lane's elements below the channel `end`.
  template <class Body>
  __device__ void for_each(Head& head, int end, Body body) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        if (channel(i, j) < end) body(channel(i, j), head.pairs[i][j]);
      }
    }
  }

  // A query or key is normalized, rotated and mixed, in this order. A value is only normalized. The
  // whole warp must make each call.

  __device__ void normalize(Head& head, const Head& weights) const {
    float factor = rsqrtf(mean_square(head) + steps_.norm_eps);
    if (__any_sync(kAllLanes, factor == 0)) {  // The squares overflowed.
      const float shrink = factor == 0 ? 0x1p-70F : 1;
      for_each(head, Dim, [&](int, float& value) { value *= shrink; });
      factor = rsqrtf(mean_square(head) + steps_.norm_eps * shrink * shrink);
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) head.pairs[i][j] *= factor * weights.pairs[i][j];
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

  /// The Hadamard transform, if there is one.
  __device__ void mix(Head& head) const {
    if (steps_.mixed_pairs == 0) return;
    auto& x = head.pairs;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (rotates(i)) butterfly(x[i][0], x[i][1]);
    }
#pragma unroll
    for (int distance = 1; distance < kPairs; distance *= 2) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        if ((i & distance) != 0 || distance >= steps_.mixed_pairs || !rotates(i)) continue;
        butterfly(x[i][0], x[i | distance][0]);
        butterfly(x[i][1], x[i | distance][1]);
      }
    }
#pragma unroll 1
    for (int lanes = 1; lanes * kPairs < steps_.mixed_pairs; lanes *= 2) {
      const bool second = (threadIdx.x & lanes) != 0;
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) {
        float& own = x[i / 2][i % 2];
        const float other = __shfl_xor_sync(kAllLanes, own, lanes);
        if (rotates(i / 2)) own = second ? butterfly(other, own, -1) : butterfly(own, other, 1);
      }
    }
  }

  /// Calls `write(channel, bits)` with each of the lane's elements, as f16 or bf16.
  template <class Write>
  __device__ void round(const Head& head, DType type, Write write) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const uint32_t bits = pack(type, head.pairs[i][0], head.pairs[i][1]);
      write(channel(i, 0), static_cast<uint16_t>(bits));
      write(channel(i, 1), static_cast<uint16_t>(bits >> 16));
    }
  }

  /// Like `round`, but calls `write(first_channel, run)`. It requires `in_runs`.
  template <class T, class Write>
  __device__ void round_runs(const Head& head, Write write) const {
    constexpr int kWords = sizeof(Run) / 4;
    const auto pair = [&](int i) {
      return narrow_pair<T>({head.pairs[i % kPairs][0], head.pairs[i % kPairs][1]});
    };
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      Run run;
#pragma unroll
      for (int k = 0; k < kWords; ++k)
        run.words[k] = apart() ? halves_of(pair(2 * k), pair(2 * k + 1), j) : pair(j * kWords + k);
      write(run_start(j), run);
    }
  }

  /// Puts a head in shared memory, for `quantize`.
  __device__ void stage(Head& head, float (&staging)[Dim]) const {
    __syncwarp();
    for_each(head, Dim, [&](int channel, float value) { staging[channel] = value; });
    __syncwarp();
  }

  /// The whole warp quantizes one key or value into a slot of `group`, unless that is null.
  __device__ void quantize(const float (&staging)[Dim], int member, std::byte* group,
                           int slot) const {
    quantize_head<Dim>(staging, {cache(member).encoding}, cache(member).dim,
                       steps_.fixed_scales[member], group, slot);
  }

  __device__ const HeadRows& cache(int member) const {
    return member == kKeyMember ? p_.keys : p_.values;
  }

  /// Where a 16-bit cache has the key or value of `position`, or null if it lacks `page`.
  __device__ uint16_t* cache_row(int member, int page, int position, int kv_head) const {
    if (!cache(member).has(page)) return nullptr;
    return reinterpret_cast<uint16_t*>(
        cache(member).row(page, position & (kPageTokens - 1), kv_head));
  }

  /// The `kv::Group` that holds `position` in a quantized cache, or null if the cache lacks `page`.
  __device__ std::byte* cache_group(int member, int page, int position, int kv_head) const {
    return reinterpret_cast<std::byte*>(
        cache_row(member, page, position & -kv::Group::kTokens, kv_head));
  }

  /// Reads the lane's channels of `values`, or returns zeros if that is null.
  __device__ Head read_floats(const float* values) const {
    Head head{};
    if (values != nullptr)
      for_each(head, p_.queries.dim, [&](int channel, float& value) { value = values[channel]; });
    return head;
  }

 protected:
  __device__ static int pair(int i) { return threadIdx.x % Lanes * kPairs + i; }
  __device__ bool rotates(int i) const { return pair(i) < steps_.rotated_pairs; }

  __device__ int channel(int i, int j) const {
    const auto [first, second] = pair_channels(steps_.pairing, steps_.rotated_pairs, pair(i));
    return j == 0 ? first : second;
  }

  __device__ bool halves() const { return steps_.pairing == RopePairing::kHalves; }
  /// Whether a lane's channels form two runs. They do, unless the rotated channels end in the
  /// middle of a lane's share.
  __device__ bool has_runs() const { return !halves() || steps_.rotated_pairs % kPairs == 0; }
  /// Whether one run has the pairs' first channels and the other their second, as in NeoX's RoPE.
  __device__ bool apart() const { return halves() && rotates(0); }
  __device__ int run_start(int run) const {
    return apart() ? channel(0, run) : 2 * pair(0) + run * kPairs;
  }

  const Problem& p_;
  const Preparation& steps_;

 private:
  /// The low halves of two words, or with `high` their high halves.
  __device__ static uint32_t halves_of(uint32_t first, uint32_t second, bool high) {
    return __byte_perm(first, second, high ? 0x7632 : 0x5410);
  }

  template <class Word>
  __device__ Bits gather(const Word* head) const {
    Bits bits;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        bits.pairs[i][j] = channel(i, j) < p_.queries.dim ? head[channel(i, j)] : 0;
      }
    }
    return bits;
  }

  /// The head's mean square, which each of its lanes gets.
  __device__ float mean_square(const Head& head) const {
    float squares = 0;
#pragma unroll
    for (const auto& pair : head.pairs) squares += pair[0] * pair[0] + pair[1] * pair[1];
    return __fdividef(cuda::warp_sum<Lanes>(squares), p_.queries.dim);
  }

  RopeFrequency frequencies_[kPairs];
  float sin_[kPairs];
  float cos_[kPairs];
  float query_factor_;
};

}  // namespace qmill::attn
