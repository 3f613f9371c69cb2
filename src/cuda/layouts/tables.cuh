// The tables that kernels look codes up in, and their copies in shared memory.
#pragma once

#include "cuda/layouts/words.cuh"
#include "formats/tiled/layout.h"

namespace qmill::cuda {

template <class Book>
static __device__ constexpr tiled::HalfCodebook<Book> kCodebook;

/// A lookup table in shared memory that stores each entry `copies` times in a row. `copies` is a
/// power of two. The entries that one load fetches lie in random banks, but lanes that read
/// different copies never conflict.
struct SharedTable {
  std::byte* entries = nullptr;
  int copies = 1;

  /// Writes `entry_at(i)` for each i below `Count`. The block's first `Threads` threads call this,
  /// and then meet at a barrier.
  template <int Count, int Threads, class EntryAt>
  __device__ void fill(EntryAt entry_at) const {
    using Entry = decltype(entry_at(0));
    constexpr int kRounds = ceil_div(Count, Threads);
    static_assert(Count < Threads || Count % Threads == 0);
    if (Count < Threads && threadIdx.x >= Count) return;
    Entry own[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) own[i] = entry_at(i * Threads + threadIdx.x);
    const unsigned first = threadIdx.x * copies;
    // Threads start at different copies, so that their stores fall into different banks.
    const unsigned skew = first * sizeof(Entry) / tiled::kBankRowBytes;
#pragma unroll 1
    for (int copy = 0; copy < copies; ++copy) {
      Entry* const target =
          reinterpret_cast<Entry*>(entries) + first + ((copy + skew) & (copies - 1));
#pragma unroll
      for (int i = 0; i < kRounds; ++i) target[i * Threads * copies] = own[i];
    }
  }
};

/// Fills `table` with E's codebook, if it has one.
template <class E, int Threads>
__device__ inline void stage_codebook(SharedTable table) {
  if constexpr (VectorEncoding<E>) {
    using Entry = Words<tiled::Layout<E>::kEntryBytes / 4>;
    table.fill<E::Codebook::kEntries.size(), Threads>([](unsigned index) {
      return reinterpret_cast<const Entry*>(&kCodebook<typename E::Codebook>)[index];
    });
  }
}

template <class E>
inline constexpr bool kHasLevelPairs = tiled::Layout<E>::kShape.level_pair_bytes > 0;

/// Whether `table` holds the *level pairs* of an encoding that maps codes to levels: the two levels
/// for each pair of codes. That pays only if each lane has a copy. Otherwise a lookup in registers
/// is faster.
template <class E>
__device__ inline bool takes_level_pairs(SharedTable table) {
  return kHasLevelPairs<E> && table.copies == tiled::kLanes;
}

/// Entry `first + 16 * second` has the levels of those two codes, plus 128, in its halves.
template <class E, int Threads>
__device__ inline void stage_level_pairs(SharedTable table) {
  if constexpr (kHasLevelPairs<E>) {
    if (!takes_level_pairs<E>(table)) return;
    table.fill<tiled::kLevelPairs, Threads>([](unsigned codes) -> uint32_t {
      return (E::level(codes % 16) + 128) | (E::level(codes / 16) + 128) << 16;
    });
  }
}

}  // namespace qmill::cuda
