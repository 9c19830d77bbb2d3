// Hands out tiles. A cluster draws its next pair from a counter when it starts on the last, so a
// cluster that is late, because a foreign kernel holds its SMs, holds no work up.
//
// The two blocks take tiles that lie one above the other and share B. An expert's odd last row of
// tiles is paired side by side instead, so that no block idles. Pairs go down bands of kBand
// before they go right, so that the clusters that run together find their operands in L2.
#pragma once

#include "experts/hopper/problem.cuh"

constexpr int kBand = 8;

// How one expert's output is cut up.
struct Tiling {
  int first_row, rows, steps;

  DEVICE Tiling(const Args& args, int expert) {
    const int* offsets = args.offsets + expert;
    if constexpr (kOverPicks) {
      first_row = 0, rows = args.m, steps = 0;
      for (int c = 0; c < args.chunks; ++c, offsets += args.experts + 1) {
        steps += ceil_div(offsets[1] - offsets[0], kBox);
      }
    } else {
      first_row = offsets[0] - args.offsets[0], rows = offsets[1] - offsets[0];
      steps = ceil_div(args.k, kBox);
    }
  }

  DEVICE int pairs(int columns) const {
    const int down = ceil_div(rows, kTileM);
    return down / 2 * columns + down % 2 * ceil_div(columns, 2);
  }

  DEVICE Tile tile(int expert, int pair, int columns, int block) const {
    const int down = ceil_div(rows, kTileM), stacked = down / 2;
    const bool shares_b = pair < stacked * columns;
    int row = down - 1, column = 2 * (pair - stacked * columns) + block;
    if (shares_b) {
      const int band = pair / (kBand * columns), within = pair % (kBand * columns);
      const int height = min(kBand, stacked - band * kBand);
      row = 2 * (band * kBand + within % height) + block, column = within / height;
    }
    const int real = column < columns ? min(kTileM, rows - row * kTileM) : 0;
    const int n = min(column, columns - 1) * kTileColumns;
    return {expert, first_row + row * kTileM, real, n, steps, shares_b};
  }
};

// Run by one warp of block 0. Lane i posts the tiles of block i.
DEVICE void post_tiles(const Args& args, Shared shared, const Status& status) {
  const int columns = ceil_div(args.n, kTileColumns), block = lane_index();
  int expert = 0;
  u32 pairs_before = 0;
  for (u32 parity = 1;; parity ^= 1) {
    mbarrier_wait_acquire_cta(shared.tile_taken(), parity, status);
    const u32 pair = __shfl_sync(kAllLanes, block == 0 ? atomicAdd(args.next_work, 1) : 0, 0);
    Tile tile = {.steps = -1};
    for (; expert < args.experts; ++expert) {
      const Tiling tiling(args, expert);
      if (pair - pairs_before < tiling.pairs(columns)) {
        tile = tiling.tile(expert, pair - pairs_before, columns, block);
        break;
      }
      pairs_before += tiling.pairs(columns);
    }
    if (block < 2) {
      const u32 to = in_block(shared.tile(), block);
      st_cluster(to, tile.expert, tile.m, tile.rows, tile.n);
      st_cluster(to + 16, tile.steps, tile.shares_b, 0, 0);
      mbarrier_arrive_release_cluster(in_block(shared.tile_posted(), block));
    }
    if (tile.steps >= 0) continue;
    // Every cluster draws once in vain. The last to do so leaves the counter at zero.
    if (block == 0 && pair == pairs_before + gridDim.x / 2 - 1) *args.next_work = 0;
    return;
  }
}

// How every other warp follows the tiles.
struct TileReader {
  u32 parity = 0;

  DEVICE bool next(Tile& tile, Shared shared, const Status& status) {
    mbarrier_wait_acquire_cluster(shared.tile_posted(), parity, status);
    parity ^= 1;
    const Unit<16> low = ld_shared(shared.tile()), high = ld_shared(shared.tile() + 16);
    // The shuffles tell the compiler that these are uniform, and wait for the loads.
    const auto uniform = [](u32 word) { return int(__shfl_sync(kAllLanes, word, 0)); };
    tile = {uniform(low.word[0]), uniform(low.word[1]),  uniform(low.word[2]),
            uniform(low.word[3]), uniform(high.word[0]), uniform(high.word[1])};
    if (lane_index() == 0) mbarrier_arrive_remote(in_block(shared.tile_taken(), 0));
    return tile.steps >= 0;
  }
};

// Walks an expert's picks, 64 at a time, through all the chunks.
class PickCursor {
 public:
  DEVICE PickCursor(const Args& args, int expert)
      : offsets_(args.offsets + expert), stride_(args.experts + 1) {}

  // Moves to the next step, which must exist.
  DEVICE void advance() {
    first_ += kBox;
    for (; first_ >= end_; offsets_ += stride_) first_ = offsets_[0], end_ = offsets_[1];
  }

  DEVICE int first() const { return first_; }
  DEVICE int count() const { return min(kBox, end_ - first_); }

 private:
  const int* offsets_;
  int stride_, first_ = 0, end_ = 0;
};
