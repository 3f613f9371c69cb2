// The product of a panel and many tokens on Intel's tile registers (AMX).
//
// One instruction gives the integer products of a group with 16 tokens. A group's unpacked codes
// and a tile's runs already lie as it takes them. The vector units scale those products as they do
// their own, so the results have the same bits as AVX-512's.
//
// It follows loops.h in the stretch that is compiled for AVX-512.
#pragma once

#include "cpu/matmul/loops.h"

namespace qmill::cpu {

/// The vectors of a processor with AMX.
struct Amx : Avx512 {};

/// Those are Xeons, whose memory is far away. On 16 cores of one, this decodes 8% faster than the
/// default, whereas an EPYC decodes 6% slower with it.
template <>
struct Prefetch<Amx> {
  static constexpr uintptr_t kDistance = 6144;
  static constexpr int kLocality = 2;  ///< L2.
};

/// The tile registers, set up for groups of `Quads` quads. Registers 0 and 1 hold the products of
/// the first 16 tokens and of the rest, 2 and 3 hold those tokens' codes, and 4 holds the group's.
///
/// The compiler does not know which memory these instructions touch. A `fence` must stand between
/// them and any other code that uses it.
template <int Quads>
class TileRegisters {
 public:
  static constexpr int kTokens = 16;

  explicit TileRegisters(int tokens) : has_rest_(tokens > kTokens) {
    static constexpr auto kShapes = [] {
      std::array<Shapes, TokenTile::kMaxTokens + 1> all{};
      for (int count = 1; count <= TokenTile::kMaxTokens; ++count) all[count] = shapes_for(count);
      return all;
    }();
    _tile_loadconfig(&kShapes[tokens]);
  }
  TileRegisters(const TileRegisters&) = delete;
  TileRegisters& operator=(const TileRegisters&) = delete;
  ~TileRegisters() { _tile_release(); }

  /// Starts the products of unsigned `codes` with part `part` of each token's run.
  [[gnu::always_inline]] void multiply(const U32<Amx>* codes, const Run* x, int part) const {
    _tile_loadd(4, codes, sizeof(*codes));
    _tile_loadd(2, &x[0].quads[part * Quads], sizeof(Run));
    _tile_zero(0);
    _tile_dpbsud(0, 2, 4);
    if (!has_rest_) return;
    _tile_loadd(3, &x[kTokens].quads[part * Quads], sizeof(Run));
    _tile_zero(1);
    _tile_dpbsud(1, 3, 4);
  }

  /// Stores them, a vector for each token.
  [[gnu::always_inline]] void store(I32<Amx>* products) const {
    _tile_stored(0, products, sizeof(*products));
    if (has_rest_) _tile_stored(1, products + kTokens, sizeof(*products));
  }

  [[gnu::always_inline]] static void fence() {
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }

 private:
  /// The operand of `ldtilecfg`.
  struct alignas(64) Shapes {
    uint8_t palette = 1;
    uint8_t reserved[15]{};
    uint16_t row_bytes[16]{};
    uint8_t rows[16]{};
  };

  static constexpr Shapes shapes_for(int tokens) {
    Shapes shapes;
    const auto set = [&](int index, int rows, int row_bytes) {
      shapes.rows[index] = static_cast<uint8_t>(rows);
      shapes.row_bytes[index] = static_cast<uint16_t>(row_bytes);
    };
    for (int half = 0; half * kTokens < tokens; ++half) {
      const int rows = std::min(kTokens, tokens - half * kTokens);
      set(half, rows, 4 * kPanelRows);
      set(2 + half, rows, 4 * Quads);
    }
    set(4, Quads, 4 * kPanelRows);
    return shapes;
  }

  bool has_rest_;
};

/// Each group passes four phases, one in each turn of the loop: it is unpacked, multiplied, stored
/// and scaled. So no phase waits for the one before it, and the vector units work beside the tiles.
template <class F>
void multiply_blocks_on_tiles(const PanelBlock<F>* blocks, const TokenTile& tile,
                              PerRow<float>* out) {
  using V = Amx;
  constexpr int kRuns = F::kValues / Run::kValues, kPerRun = Group<V, F>::kPerRun, kPhases = 4;
  const int tokens = tile.tokens;
  const auto groups = static_cast<size_t>(tile.cols / Run::kValues * kPerRun);
  const auto runs_of = [&](size_t group) { return tile.runs + group / kPerRun * tokens; };

  const TileRegisters<Run::kValues / 4 / kPerRun> registers(tokens);
  Group<V, F> unpacked[kPhases];
  I32<V> products[2][TokenTile::kMaxTokens];
  F32<V> sums[TokenTile::kMaxTokens];
  std::memset(sums, 0, tokens * sizeof(*sums));
  for (size_t run = 0; run * kPerRun < groups + kPhases - 1; ++run) {
#pragma GCC unroll 2
    for (int part = 0; part < kPerRun; ++part) {
      const size_t turn = run * kPerRun + part;  // Before the first group, an index wraps around.
      if (const size_t g = turn - 2; g < groups) registers.store(products[g % 2]);
      if (const size_t g = turn - 1; g < groups)
        registers.multiply(unpacked[g % kPhases].codes().quads(), runs_of(g), g % kPerRun);
      if (turn < groups) {
        if (part == 0) prefetch_beyond<V, sizeof(*blocks) / kRuns>(blocks, run);
        unpacked[turn % kPhases] = {blocks[run / kRuns], {static_cast<int>(run % kRuns), part, 0}};
      }
      if (const size_t g = turn - 3; g < groups) {
        const Run* const x = runs_of(g);
#pragma GCC unroll 4
        for (int t = 0; t < tokens; ++t) {
          const F32<V> product = unpacked[g % kPhases].scaled(products[g % 2][t], x[t]);
          sums[t] = V::fma(product, V::splat(x[t].step), sums[t]);
        }
      }
      registers.fence();
    }
  }
  std::memcpy(out, sums, tokens * sizeof(*out));
}

/// Takes the tile registers for as many tokens as repay storing a group and loading it again.
struct AmxBlocks {
  static constexpr int kLeastTokens = 8;

  template <class V, class F>
  static void multiply(const PanelBlock<F>* blocks, const TokenTile& tile, PerRow<float>* out) {
    if (tile.tokens < kLeastTokens) return VectorBlocks::multiply<V>(blocks, tile, out);
    multiply_blocks_on_tiles(blocks, tile, out);
  }
};

}  // namespace qmill::cpu
