// Fills the stages: B by TMA, and A either by TMA or gathered row by row with cp.async.
#pragma once

#include "experts/hopper/tiles.cuh"

constexpr int kGatherThreads = 128;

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

// Run by one thread.
DEVICE void load_boxes(const Args& args, const Tile& tile, const PickCursor& picks, int step,
                       Shared shared, int stage) {
  const u32 loaded = shared.stage_loaded(stage);
  mbarrier_arrive_expect(loaded, (kGathers ? 4 : 6) * kBoxBytes);
#pragma unroll
  for (int box = 0; box < 4; ++box) {
    const auto [x, y, z] = b_corner(args, tile, picks, step, box);
    const u32 to = shared.b(stage) + box * kBoxBytes;
    if (!tile.shares_b) {
      tma_load(to, args.b, x, y, z, loaded);
    } else if (box / 2 == cluster_rank()) {
      tma_load_both(to, args.b, x, y, z, loaded);
    }
  }
#pragma unroll
  for (int box = 0; box < (kGathers ? 0 : 2); ++box) {
    const u32 to = shared.a(stage) + box * kBoxBytes;
    tma_load(to, args.a, step * kBox, tile.m + box * kBox, 0, loaded);
  }
}

// A warp's quarter of A, in 8 copies of four lines each. `prepare` runs before the stage is free.
template <bool OverPicks>
class Gatherer;

// A tile's rows stay the same at every step. A warp fills 32 lines.
template <>
class Gatherer<false> {
 public:
  DEVICE Gatherer(const Args& args, const Tile& tile, int warp)
      : first_line_(warp * 32 + lane_index() / 8) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // Lines past the end are filled with zeros, but still need a valid address.
      rows_[i] = args.row_of[tile.m + max(0, min(first_line_ + 4 * i, tile.rows - 1))];
    }
  }

  DEVICE void prepare(const Args&, const PickCursor&) {}

  DEVICE void copy(const Args& args, const Tile& tile, int step, u32 a) const {
    const int unit = lane_index() % 8, column = step * kBox + unit * 8;
    const int real_lines = column < args.k ? tile.rows - first_line_ : 0;
    const char* from = args.gathered + (column < args.k ? column * 2 : 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      cp_async_or_zero(a + first_line_ * 128 + i * 512 + swizzled(unit, first_line_ + i % 2 * 4),
                       row_address(from, rows_[i], args.k * 2), 4 * i < real_lines);
    }
  }

 private:
  const int first_line_;
  u32 rows_[8];
};

// Each step takes 64 new rows. A warp fills 16 lines of both boxes.
template <>
class Gatherer<true> {
 public:
  DEVICE Gatherer(const Args&, const Tile&, int warp) : first_line_(warp * 16 + lane_index() / 8) {}

  DEVICE void prepare(const Args& args, const PickCursor& picks) {
    const int* row_of = args.row_of + picks.first() + first_line_;
    if (picks.left() > 2 * kBox + first_line_) prefetch_l1(row_of + 2 * kBox);
#pragma unroll
    for (int i = 0; i < 4; ++i) rows_[i] = first_line_ + 4 * i < picks.left() ? row_of[4 * i] : -1;
  }

  DEVICE void copy(const Args& args, const Tile& tile, int, u32 a) const {
    const int unit = lane_index() % 8, real_columns = tile.rows - unit * 8;
    const char* from = args.gathered + (tile.m + unit * 8) * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const char* row = row_address(from, max(rows_[i], 0), args.m * 2);
      const u32 line = a + first_line_ * 128 + i * 512 + swizzled(unit, first_line_ + i % 2 * 4);
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        cp_async_or_zero(line + box * kBoxBytes, row + box * 128,
                         rows_[i] >= 0 && box * kBox < real_columns);
      }
    }
  }

 private:
  const int first_line_;
  int rows_[4];
};

// The loading warpgroup. Warp 0 of block 0 hands out the tiles and warp 1 drives the TMA. If A is
// gathered, all four warps do that as well: two cannot issue the copies as fast as they are used.
DEVICE void load(const Args& args, Shared shared, const Status& status, int warp) {
  const bool schedules = warp == 0 && cluster_rank() == 0;
  Scheduler scheduler;
  if (schedules) {
    do scheduler.draw(args);
    while (scheduler.post(args, shared, status) && !kGathers);
  }
  if (!kGathers && warp != 1) return;

  Ring ring;
  TileReader tiles;
  for (Tile tile; tiles.next(tile, shared, status);) {
    if (kGathers && schedules) scheduler.draw(args);
    PickCursor picks(args, tile.expert);
    Gatherer<kOverPicks> gatherer(args, tile, warp);
    for (int step = 0;; ++step, ring.advance()) {
      // Once a stage of this tile has been used, all have taken the tile, so posting cannot block.
      if (kGathers && schedules && step == min(kStages + 1, tile.steps)) {
        scheduler.post(args, shared, status);
      }
      if (step == tile.steps) break;
      if constexpr (kOverPicks) picks.advance();
      gatherer.prepare(args, picks);
      mbarrier_wait_acquire_cta(shared.stage_used(ring.stage), ring.parity ^ 1, status);
      if (warp == 1 && elect_one()) load_boxes(args, tile, picks, step, shared, ring.stage);
      __syncwarp();
      if constexpr (kGathers) {
        gatherer.copy(args, tile, step, shared.a(ring.stage));
        cp_async_arrive(shared.stage_loaded(ring.stage));
      }
    }
  }
}
