// The three threads that feed a wgmma attention block with tiles, keys and values.
#pragma once

#include "cuda/attention/wgmma_block.cuh"
#include "cuda/ptx/cluster.cuh"

namespace qmill::attn::hopper {

/// Draws the next slot of the tiling, which is a tile's number, that no cluster has taken. Each
/// slot leads to one draw, so the last draw wraps the counter to 0. `cursor` belongs to
/// `draw_ring`.
template <int Dim>
__device__ uint32_t draw_slot(const WgmmaParams& p, Shared<Dim>& shared, Ring<1>::Cursor& cursor) {
  Ring<1>& ring = shared.draw_ring;
  const uint32_t slots = p.tiling.slots();
  if (p.rank() == 0) {
    const uint32_t slot = p.clusters() + atomicInc(p.counter, slots - 1);
    if (p.cluster > 1) {
      ring.await_free(cursor);
      ptx::st_async(&shared.drawn_slot, __hiloint2double(0, slot), ring.full, 1);
    }
    return slot;
  }
  ptx::mbarrier_arrive_expect_tx(ring.full, sizeof(shared.drawn_slot));
  ring.await_full(cursor);
  const uint32_t slot = __double2loint(shared.drawn_slot);
  // After its last draw, the first block may have exited.
  if (slot < slots) ptx::mbarrier_arrive_cluster(ring.free, 0);
  return slot;
}

template <int Dim>
__device__ Piece relayed_piece(const WgmmaParams& p, int place, int index) {
  const TileSchedule::Piece part = p.relay.schedule.piece(place, index);
  Piece piece{p.tiling.tile(p, part.row_tile)};
  const float share = __fdividef(piece.sequence.keys.tokens, p.batch.keys.limit);
  const auto chunk = [&](int step) { return __float2int_rn(step * share) * Config<Dim>::kChunks; };
  piece.resumes = part.begin > 0;
  piece.passes_on = part.end < p.relay.steps;
  piece.first_chunk = chunk(part.begin);
  if (piece.passes_on) piece.end_chunk = chunk(part.end);
  return piece;
}

/// Finds the block's tiles and fetches their queries. Tiles of equal length are dealt out in turn,
/// or by the relay's schedule, and others are drawn from a counter. A tile's queries are requested
/// only after all keys of the tile before, because those are needed sooner.
template <int Dim>
__device__ void schedule_tiles(const WgmmaParams& p, Shared<Dim>& shared) {
  typename decltype(shared.query_ring)::Cursor cursor;
  const auto publish = [&](const Piece& tile) {
    const int stage = shared.query_ring.await_free(cursor);
    shared.tiles[stage] = tile;
    ptx::mbarrier_arrive(&shared.tile_known[stage]);
    return stage;
  };
  const bool relays = p.relay.applies(p.batch);
  const int place = relays ? ptx::ld_cluster(&shared.ticket, 0) : 0;
  shared.baton = place * p.cluster + p.rank();
  const uint32_t slots = relays ? p.relay.schedule.pieces(place) : p.tiling.slots();
  const bool draws = !relays && !p.tiling.uniform && slots > p.clusters();
  Ring<1>::Cursor draw_cursor;
  const auto after = [&](uint32_t slot) {
    if (draws) return draw_slot(p, shared, draw_cursor);
    return slot + (relays ? 1 : p.clusters());
  };
  uint32_t parity = 1;
  for (uint32_t slot = relays ? 0 : p.cluster_index(); slot < slots; slot = after(slot)) {
    Piece tile = relays ? relayed_piece<Dim>(p, place, slot) : Piece{p.tiling.tile(p, slot)};
    if (tile.tokens == 0) continue;
    tile.own = tile.part(p.rank() * p.block_tokens(), p.block_tokens());
    const int stage = publish(tile);
    ptx::griddep_wait();
    ptx::Mbarrier* full = &shared.query_ring.full[stage];
    ptx::mbarrier_arrive_expect_tx(full, p.block_tokens() * p.tiling.tile_heads * Dim * 2);
    // In a ragged batch, only the axis of tokens knows where the tensor ends.
    const int outer = tile.sequence.queries.outer;
    const int skipped = p.batch.ragged ? outer : 0;
#pragma unroll
    for (int panel = 0; panel < Dim / 64; ++panel) {
      ptx::cp_async_bulk_tensor(
          shared.queries[stage].panels[panel], &p.query_map,
          {64 * panel, tile.first_head, tile.own.first_token + skipped, outer - skipped}, full);
    }
    ptx::mbarrier_wait(&shared.keys_requested, parity ^= 1);
  }
  ptx::mbarrier_arrive(&shared.query_ring.full[publish({})]);
}

/// Fetches the keys of each tile, with their `Step`s, or else the values. A tile that sees no key
/// still gets one step, so that it is written like any other.
template <bool OfKeys, int Dim, class Tile, int Stages>
__device__ void stream_steps(const WgmmaParams& p, Shared<Dim>& shared, Tile (&buffers)[Stages],
                             Ring<Stages>& ring) {
  using C = Config<Dim>;
  typename Ring<Stages>::Cursor cursor;
  typename decltype(shared.query_ring)::Cursor tiles;
  while (true) {
    ptx::mbarrier_wait(&shared.tile_known[tiles.stage], tiles.parity);
    const Piece& tile = shared.tiles[tiles.stage];
    if (tile.tokens == 0) break;

    const KeyWalk<C::kChunkKeys> walk(p.visibility, tile);
    int chunk = walk.skip_hidden(p.visibility, tile, tile.first_chunk);
    const auto next_start = [&] { return chunk < tile.end_chunk ? walk.start(chunk) : -1; };
    ptx::griddep_wait();
    for (Step<Dim> step{}; !step.last;) {
      int outers[C::kChunks];  // What lies outside the tensor maps comes as zeros.
      step.masked = step.cut = false;
#pragma unroll
      for (int i = 0; i < C::kChunks; ++i) {
        const int start = next_start();
        step.starts[i] = start >= 0 ? start : tile.sequence.keys.tokens;
        outers[i] = start >= 0 ? p.batch.key_outer(tile.sequence, start) : -1;
        step.cut |= step.origin(i, tile) != step.starts[i];
        if (OfKeys && start >= 0) {
          const int end = min(start + C::kChunkKeys, tile.sequence.keys.tokens);
          step.masked |= !walk.sees_all(p.visibility, tile, start, end);
        }
        chunk = walk.skip_hidden(p.visibility, tile, chunk + 1);
      }
      step.last = next_start() < 0;

      const int stage = ring.await_free(cursor);
      if (OfKeys) shared.steps[stage] = step;
      ptx::mbarrier_arrive_expect_tx(&ring.full[stage], sizeof(Tile));
#pragma unroll
      for (int i = 0; i < C::kChunks; ++i) {
        const int token =
            p.batch.key_token(step.starts[i]) - (step.starts[i] - step.origin(i, tile));
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel) {
          void* const target = buffers[stage].panels[panel][i * C::kChunkKeys];
          const CUtensorMap* const map = OfKeys ? &p.key_map : &p.value_map;
          const int4 corner{(OfKeys ? 0 : tile.first_channel) + 64 * panel, tile.kv_head, token,
                            outers[i]};
          if (p.cluster == 1) {
            ptx::cp_async_bulk_tensor(target, map, corner, &ring.full[stage]);
          } else if (p.rank() == 2 * (i * Tile::kPanels + panel) / (C::kChunks * Tile::kPanels)) {
            ptx::cp_async_bulk_tensor_multicast(target, map, corner, &ring.full[stage], 0b11);
          }
        }
      }
    }
    if (OfKeys) ptx::mbarrier_arrive(&shared.keys_requested);
    ptx::mbarrier_arrive(&shared.query_ring.free[tiles.take()]);
  }
  // The block must not exit while the other one may still arrive at its barriers.
  for (int i = 0; p.cluster > 1 && i < Stages; ++i) ring.await_free(cursor);
}

}  // namespace qmill::attn::hopper
