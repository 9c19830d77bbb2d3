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
  if constexpr (kProduct == Product::Fp8Picks) {
    return {0, n, picks.slot(args)};
  } else if constexpr (kOverPicks) {
    // The map's z picks a window of 64 rows that ends before row z. Starting part of the way into
    // the window makes the TMA fill what follows the expert's last pick with zeros.
    return {n, kBox - picks.count(), picks.first() + picks.count()};
  } else if constexpr (kProduct == Product::Up && kGated) {
    const int output = kInterleaved ? tile.n + n : box % 2 * args.n + tile.n + box / 2 * kBox;
    return kBAlongK ? Corner{k, output, tile.expert} : Corner{output, k, tile.expert};
  } else {
    return kBAlongK ? Corner{k, n, tile.expert} : Corner{n, k, tile.expert};
  }
}

// Run by one thread. The box lands in both blocks if they share B, and each sends half of them.
DEVICE void load_b(const TensorMap& map, const Tile& tile, Corner corner, int box, u32 b,
                   u32 loaded) {
  const auto [x, y, z] = corner;
  if (!tile.shares_b) {
    tma_load(b + box * kBoxBytes, map, x, y, z, loaded);
  } else if (box / (kBoxesOfB / 2) == cluster_rank()) {
    tma_load_both(b + box * kBoxBytes, map, x, y, z, loaded);
  }
}

// Run by one thread, for an A that has a row for each pick.
DEVICE void load_a(const TensorMap& map, const Tile& tile, int step, int box, u32 a, u32 loaded) {
  tma_load(a + box * kBoxBytes, map, step * kBox, tile.first_pick + tile.m + box * kBox, 0, loaded);
}

// Run by one thread of Fp8Picks. A tile that hangs over B's edge gets its first half's twice.
DEVICE void load_slot_scales(const Args& args, const Tile& tile, i64 slot, u32 to, u32 loaded) {
  const auto of = [&](const char* scales, int channels, int first) {
    return scales + (slot * channels + min(first, channels - kTile)) / kTile * sizeof(SlotScales);
  };
  bulk_load(to, of(args.a_scales, args.m, tile.m), kTile, loaded);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const char* pairs = of(args.b_scales, args.n, tile.n + half * kTile) + kTile;
    bulk_load(to + kTile + half * 2 * kTile, pairs, 2 * kTile, loaded);
  }
}

// Run by one thread, where nothing is gathered.
DEVICE void load_stage(const Args& args, const Tile& tile, const PickCursor& picks, int step,
                       Shared shared, int stage) {
  const u32 loaded = shared.stage_loaded(stage);
  mbarrier_arrive_expect(loaded, kStageBytes + (kFp8 ? kScaleBytes : 0));
#pragma unroll
  for (int box = 0; box < kBoxesOfB; ++box) {
    load_b(args.b, tile, b_corner(args, tile, picks, step, box), box, shared.b(stage), loaded);
  }
#pragma unroll
  for (int box = 0; box < 2; ++box) {
    if constexpr (kFp8) {
      const u32 to = shared.a(stage) + box * kBoxBytes;
      tma_load(to, args.a, 0, tile.m + box * kBox, picks.slot(args), loaded);
    } else {
      load_a(args.a, tile, step, box, shared.a(stage), loaded);
    }
  }
  if constexpr (kFp8) load_slot_scales(args, tile, picks.slot(args), shared.scales(stage), loaded);
}

#if LORA
// Run by one thread: box `box` of the factor and, for the first two, of the shrunk operand.
DEVICE void load_lora_box(const Args& args, const Tile& tile, const PickCursor& picks, int step,
                          int box, Shared shared, int stage) {
  const u32 loaded = shared.stage_loaded(stage);
  load_b(args.factor, tile, b_corner(args, tile, picks, step, box), box, shared.b(stage), loaded);
  if (box < 2) load_a(args.shrunk, tile, step, box, shared.a(stage), loaded);
}

// Step `step` of an adapter's. Nothing is gathered, but the barrier gets its usual arrivals.
DEVICE void load_lora_stage(const Args& args, const Tile& tile, const PickCursor& picks, int step,
                            int warp, Shared shared, int stage) {
  const u32 loaded = shared.stage_loaded(stage);
  if constexpr (kGathers) {
    cp_async_arrive(loaded);
    if (warp < kBoxesOfB && elect_one()) {
      mbarrier_arrive_expect(loaded, (warp < 2 ? 2 : 1) * kBoxBytes);
      load_lora_box(args, tile, picks, step, warp, shared, stage);
    }
  } else if (elect_one()) {
    mbarrier_arrive_expect(loaded, kStageBytes);
#pragma unroll
    for (int box = 0; box < kBoxesOfB; ++box) {
      load_lora_box(args, tile, picks, step, box, shared, stage);
    }
  }
}
#endif

DEVICE const char* gathered_row(const Args& args, u32 row) {
  const bool own = row < args.tokens;
  return row_address(own ? args.own : args.received, own ? row : row - args.tokens, args.row_bytes);
}

// In FP8, an A that has a row for each pick comes by TMA, and only its exponents are gathered.
DEVICE bool takes_boxes(const Args& args) { return kFp8 && args.row_of == nullptr; }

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
      from_[i] = row_at(args, tile, first_line_ + 4 * i) + lane_index() % 8 * 16 - 128;
    }
    if constexpr (kFp8) exponents_ = row_at(args, tile, threadIdx.x) + args.k;
  }

  DEVICE void prepare(const Args&, const PickCursor&) {
#pragma unroll
    for (int i = 0; i < 8; ++i) asm volatile("add.u64 %0, %0, 128;" : "+l"(from_[i]));
  }

  DEVICE void copy(const Args& args, const Tile& tile, int step, Shared shared, int stage) const {
    const int unit = lane_index() % 8;
    const u32 a = shared.a(stage);
    const int real_lines = step * kBox + unit * 8 < args.k ? tile.rows - first_line_ : 0;
#pragma unroll
    for (int i = 0; i < 8 && !takes_boxes(args); ++i) {
      cp_async_or_zero(a + first_line_ * 128 + i * 512 + swizzled(unit, first_line_ + i % 2 * 4),
                       from_[i], 4 * i < real_lines);
    }
    if (kFp8 && step % 4 == 0) copy_exponents(args, tile, step, shared.scales(stage));
  }

 private:
  // Lines past the end are filled with zeros, and take the last row's exponents.
  static DEVICE const char* row_at(const Args& args, const Tile& tile, int line) {
    const u32 pick = tile.first_pick + tile.m + max(0, min(line, tile.rows - 1));
    const u32 row = takes_boxes(args) ? pick : args.row_of[pick];
    return gathered_row(args, row);
  }

  DEVICE void copy_exponents(const Args& args, const Tile& tile, int step, u32 to) const {
    cp_async_word(to + 4 * threadIdx.x, exponents_ + step);
    if (threadIdx.x < kGatherThreads - 2) return;
    const u32 half = threadIdx.x % 2, squares = u32(args.n) / kTile;
    const u32 row = tile.expert * squares + min(u32(tile.n) / kTile + half, squares - 1);
    cp_async_word(to + 4 * (kTileM + half),
                  row_address(args.b_scales + step, row, (tile.steps + 3) & ~3));
  }

  const int first_line_;
  const char *from_[8], *exponents_;
};

// Each step takes 64 new rows. A warp fills 16 lines of both boxes.
template <>
class Gatherer<true> {
 public:
  DEVICE Gatherer(const Args&, const Tile&, int warp) : first_line_(warp * 16 + lane_index() / 8) {}

  // A warp that lost a load's time at each step could never catch up. So it finds the rows of two
  // steps at once, and inside a chunk it reads their numbers two steps ahead.
  DEVICE void prepare(const Args& args, const PickCursor& picks) {
    if (steps_in_chunk_ == 0) next_row_ = look_up(args, picks, 0);
    const int half = steps_in_chunk_ % 2;
    if (half == 0) row_ = gathered_row(args, next_row_), next_row_ = look_up(args, picks, 2 * kBox);
#pragma unroll
    for (int i = 0; i < 4; ++i) rows_[i] = from_lane(row_, 16 * half + lane_index() / 8 + 4 * i);
    real_lines_ = picks.left() - first_line_;
    steps_in_chunk_ = picks.left() > kBox ? steps_in_chunk_ + 1 : 0;
  }

  DEVICE void copy(const Args&, const Tile& tile, int, Shared shared, int stage) const {
    const u32 a = shared.a(stage);
    const int unit = lane_index() % 8, real_columns = tile.rows - unit * 8;
    const u32 column = (tile.m + unit * 8) * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const char* row = rows_[i] + column;
      const u32 line = a + first_line_ * 128 + i * 512 + swizzled(unit, first_line_ + i % 2 * 4);
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        cp_async_or_zero(line + box * kBoxBytes, row + box * 128,
                         4 * i < real_lines_ && box * kBox < real_columns);
      }
    }
  }

 private:
  // Each half of the warp takes a step. Lines past the end get the last pick's row.
  DEVICE u32 look_up(const Args& args, const PickCursor& picks, int ahead) const {
    const int line = ahead + lane_index() / 16 * kBox + (first_line_ & ~15) + lane_index() % 16;
    const u32 pick = picks.first() + min(line, picks.left() - 1);
    return LORA && args.row_of == nullptr ? pick : args.row_of[pick];
  }

  const int first_line_;
  const char *row_, *rows_[4];
  u32 next_row_, steps_in_chunk_ = 0;
  int real_lines_;
};

// The loading warpgroup. Warp 0 of block 0 hands out the tiles and warp 1 drives the TMA. If A is
// gathered, each of the four loads a quarter of the stage: fewer cannot keep up.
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
    PickCursor picks(args, tile);
    Gatherer<kOverPicks> gatherer(args, tile, warp);
    for (int step = 0;; ++step, ring.advance()) {
      // Once a stage of this tile has been used, all have taken the tile, so posting cannot block.
      if (kGathers && schedules && step == min(kStages + 1, tile.steps)) {
        scheduler.post(args, shared, status);
      }
      if (step == tile.steps) break;
      if constexpr (kOverPicks) picks.advance();
      if constexpr (kGathers) gatherer.prepare(args, picks);
      mbarrier_wait_acquire_cta(shared.stage_used(ring.stage), ring.parity ^ 1, status);
#if LORA
      if (const int late = step - (tile.steps - lora_steps(args)); !kOverPicks && late >= 0) {
        load_lora_stage(args, tile, picks, late, warp, shared, ring.stage);
        __syncwarp();
        continue;
      }
#endif
      if constexpr (kGathers) {
        const u32 loaded = shared.stage_loaded(ring.stage);
        gatherer.copy(args, tile, step, shared, ring.stage);
        cp_async_arrive(loaded);
        if (warp < kBoxesOfB && elect_one()) {
          const Corner corner = b_corner(args, tile, picks, step, warp);
          const bool also_a = takes_boxes(args) && warp < 2;
          mbarrier_arrive_expect(loaded, (1 + also_a) * kBoxBytes);
          load_b(args.b, tile, corner, warp, shared.b(ring.stage), loaded);
          if (also_a) load_a(args.a, tile, step, warp, shared.a(ring.stage), loaded);
        }
      } else if (elect_one()) {
        load_stage(args, tile, picks, step, shared, ring.stage);
      }
      __syncwarp();
    }
  }
}
