// The warps that fill the stages: one drives the TMA, and two gather A's rows by cp.async.
#pragma once

#include "experts/hopper/tiles.cuh"

constexpr int kGatherThreads = 64;

struct Corner {
  int x, y, z;
};

// Where box `box` of B starts in its tensor map.
DEVICE Corner b_corner(const Args& args, const Tile& tile, const PickCursor& picks, int step,
                       int box) {
  const int n = tile.n + box * kBox, k = step * kBox;
  if constexpr (kOverPicks) {
    // The map's z picks a window of 64 rows that ends before row z. Starting part of the way into
    // the window makes the TMA fill what follows the expert's last pick with zeros.
    return {n, kBox - picks.count(), picks.first() + picks.count()};
  } else if constexpr (kProduct == Product::Up) {
    return {k, box % 2 * args.n + tile.n + box / 2 * kBox, tile.expert};
  } else {
    return kBAlongK ? Corner{k, n, tile.expert} : Corner{n, k, tile.expert};
  }
}

DEVICE void load_boxes(const Args& args, Shared shared, const Status& status) {
  const int block = cluster_rank();
  Ring ring;
  TileReader tiles;
  for (Tile tile; tiles.next(tile, shared, status);) {
    PickCursor picks(args, tile.expert);
    for (int step = 0; step < tile.steps; ++step, ring.advance()) {
      if constexpr (kOverPicks) picks.advance();
      mbarrier_wait_acquire_cta(shared.stage_used(ring.stage), ring.parity ^ 1, status);
      if (lane_index() == 0) {
        const u32 loaded = shared.stage_loaded(ring.stage);
        mbarrier_arrive_expect(loaded, (kGathers ? 4 : 6) * kBoxBytes);
#pragma unroll
        for (int box = 0; box < 4; ++box) {
          const auto [x, y, z] = b_corner(args, tile, picks, step, box);
          const u32 to = shared.b(ring.stage) + box * kBoxBytes;
          if (!tile.shares_b) {
            tma_load(to, args.b, x, y, z, loaded);
          } else if (box / 2 == block) {
            tma_load_both(to, args.b, x, y, z, loaded);
          }
        }
#pragma unroll
        for (int box = 0; box < (kGathers ? 0 : 2); ++box) {
          const u32 to = shared.a(ring.stage) + box * kBoxBytes;
          tma_load(to, args.a, step * kBox, tile.m + box * kBox, 0, loaded);
        }
      }
      __syncwarp();
    }
  }
}

// A tile's rows stay the same at every step. A warp fills one box, four lines at a time.
DEVICE void gather_rows(const Args& args, Shared shared, const Status& status, int warp) {
  const int unit = lane_index() % 8, first_line = warp * kBox + lane_index() / 8;
  const u32 row_bytes = args.k * 2;
  Ring ring;
  TileReader tiles;
  for (Tile tile; tiles.next(tile, shared, status);) {
    u32 rows[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      // Lines past the end are filled with zeros, but still need a valid address.
      rows[i] = args.row_of[tile.m + max(0, min(first_line + 4 * i, tile.rows - 1))];
    }
    for (int step = 0; step < tile.steps; ++step, ring.advance()) {
      const int column = step * kBox + unit * 8;
      const int real_lines = column < args.k ? tile.rows - first_line : 0;
      const char* from = args.gathered + (column < args.k ? column * 2 : 0);
      mbarrier_wait_acquire_cta(shared.stage_used(ring.stage), ring.parity ^ 1, status);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const u32 to =
            shared.a(ring.stage) + first_line * 128 + swizzled(unit, first_line + i % 2 * 4);
        cp_async_or_zero(to + i * 512, row_address(from, rows[i], row_bytes), 4 * i < real_lines);
      }
      cp_async_arrive(shared.stage_loaded(ring.stage));
    }
  }
}

// Each step takes 64 new rows. A warp fills 32 lines of both boxes, two lines at a time. Each lane
// fetches one line's row number, a step ahead.
DEVICE void gather_picks(const Args& args, Shared shared, const Status& status, int warp) {
  const int unit = lane_index() % 16, odd = lane_index() / 16;
  const u32 row_bytes = args.m * 2;
  Ring ring;
  TileReader tiles;
  for (Tile tile; tiles.next(tile, shared, status);) {
    PickCursor picks(args, tile.expert);
    const auto fetch = [&] {
      picks.advance();
      const int line = warp * 32 + lane_index();
      return line < picks.count() ? args.row_of[picks.first() + line] : -1;
    };
    const bool real_column = unit * 8 < tile.rows;
    const char* from = args.gathered + (real_column ? (tile.m + unit * 8) * 2 : 0);
    int next = tile.steps > 0 ? fetch() : -1;
    for (int step = 0; step < tile.steps; ++step, ring.advance()) {
      const int rows = next;
      if (step + 1 < tile.steps) next = fetch();
      const u32 to = shared.a(ring.stage) + unit / 8 * kBoxBytes + (warp * 32 + odd) * 128;
      mbarrier_wait_acquire_cta(shared.stage_used(ring.stage), ring.parity ^ 1, status);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int row = __shfl_sync(kAllLanes, rows, 2 * i + odd);
        cp_async_or_zero(to + i * 256 + swizzled(unit % 8, i % 4 * 2 + odd),
                         row_address(from, max(row, 0), row_bytes), real_column && row >= 0);
      }
      cp_async_arrive(shared.stage_loaded(ring.stage));
    }
  }
}
