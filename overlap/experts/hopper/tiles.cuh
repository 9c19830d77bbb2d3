// Hands out tiles. A cluster draws its next pair from a counter when it starts on the last, so a
// cluster that is late, because a foreign kernel holds its SMs, holds no work up.
//
// The two blocks take tiles that lie one above the other and share B. An expert's odd last row of
// tiles is paired side by side instead, so that no block idles. Pairs go down bands of kBand
// before they go right, so that the clusters that run together find their operands in L2.
#pragma once

#include "experts/fused/bank.cuh"
#include "experts/hopper/problem.cuh"

constexpr int kBand = 8;

// How one expert's output is cut up.
struct Tiling {
  int first_row, rows, steps, first_pick, end_pick;

  DEVICE Tiling(const Args& args, int expert) {
    const int* offsets = args.offsets + expert;
    first_pick = offsets[0], end_pick = offsets[1];
    if constexpr (kOverPicks) {
      first_row = 0, rows = args.m, steps = 0;
#pragma unroll 1
      for (int c = 0; c < args.chunks; ++c, offsets += args.experts + BESIDE + 1) {
        steps += ceil_div(offsets[1] - offsets[0], kStep);
      }
    } else {
      const int origin = args.out_of_chunk ? args.offsets[-BEFORE] : 0;
      first_row = first_pick - origin, rows = end_pick - first_pick, first_pick = origin;
      steps = ceil_div(args.k, kStep) + lora_steps(args);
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
      const u32 band = u32(pair) / (kBand * columns), within = pair - band * kBand * columns;
      const u32 height = min(kBand, int(stacked - band * kBand));
      row = 2 * (band * kBand + within % height) + block, column = within / height;
    }
    const int real = column < columns ? min(kTileM, rows - row * kTileM) : 0;
    const int n = min(column, columns - 1) * kTileColumns;
    return {expert, first_row + row * kTileM, real, n, steps, shares_b, first_pick, end_pick};
  }
};

// Run by one warp of block 0. Lane i posts the tiles of block i.
class Scheduler {
 public:
  // The answer is not needed until `post`, so the warp can go on meanwhile.
  //
  // The assembler takes one lane's atomic in a loop for a lock, and then leaves the whole loader
  // without uniform registers. So all lanes take part. It must not see that they have the same
  // address either, or it would merge them and wait for the answer here.
  DEVICE void draw(const Args& args) {
    const int zero = lane_index() & args.chunks >> 16;
    drawn_ = atomicAdd(args.next_work + zero, lane_index() == 0);
    if (lane_index() < args.chunks) {
      prefetch_l1(args.offsets + lane_index() * (args.experts + BESIDE + 1) + expert_);
    }
  }

  // False if there are no more tiles, which is posted too.
  DEVICE bool post(const Args& args, Shared shared, const Status& status) {
    const int columns = ceil_div(args.n, kTileColumns), block = lane_index();
    const u32 pair = __shfl_sync(kAllLanes, drawn_, 0);
    Tile tile = {.steps = -1};
    for (; expert_ < args.experts; ++expert_) {
      const Tiling tiling(args, expert_);
      if (pair - pairs_before_ < tiling.pairs(columns)) {
        tile = tiling.tile(expert_, pair - pairs_before_, columns, block);
        break;
      }
      pairs_before_ += tiling.pairs(columns);
    }
    mbarrier_wait_acquire_cta(shared.tile_taken(), parity_ ^ 1, status);
    if (block < 2) {
      const u32 to = in_block(shared.tile(parity_), block),
                posted = in_block(shared.tile_posted(), block);
      mbarrier_arrive_expect_remote(posted, 32);
      st_async_cluster(to, tile.expert, tile.m, tile.rows, tile.n, posted);
      st_async_cluster(to + 16, tile.steps, tile.shares_b, tile.first_pick, tile.end_pick, posted);
    }
    parity_ ^= 1;
    // Every cluster draws once in vain. The last to do so leaves the counter at zero.
    const bool last = tile.steps < 0 && pair == pairs_before_ + gridDim.x / 2 - 1;
    if (last && block == 0) *args.next_work = 0;
    __syncwarp();
    return tile.steps >= 0;
  }

 private:
  int expert_ = 0;
  u32 drawn_ = 0, pairs_before_ = 0, parity_ = 0;
};

// How a warp follows the tiles.
struct TileReader {
  u32 parity = 0;

  DEVICE bool next(Tile& tile, Shared shared, const Status& status) {
    mbarrier_wait_acquire_cluster(shared.tile_posted(), parity, status);
    const Unit<16> low = ld_shared(shared.tile(parity)), high = ld_shared(shared.tile(parity) + 16);
    parity ^= 1;
    // The shuffles tell the compiler that these are uniform.
    const auto uniform = [](u32 word) { return int(__shfl_sync(kAllLanes, word, 0)); };
    tile = {uniform(low.word[0]),  uniform(low.word[1]),  uniform(low.word[2]),
            uniform(low.word[3]),  uniform(high.word[0]), uniform(high.word[1]),
            uniform(high.word[2]), uniform(high.word[3])};
    __syncwarp();
    if (lane_index() == 0) mbarrier_arrive_remote(in_block(shared.tile_taken(), 0));
    return tile.steps >= 0;
  }
};

// Walks an expert's picks, a step at a time, through all the chunks.
class PickCursor {
 public:
  DEVICE PickCursor(const Args& args, const Tile& tile)
      : offsets_(args.offsets + args.experts + BESIDE + 1 + tile.expert),
        stride_(args.experts + BESIDE + 1),
        first_(tile.first_pick - kStep),
        end_(tile.end_pick) {}

  // Moves to the next step, which must exist.
  DEVICE void advance() {
    first_ += kStep;
    for (; first_ >= end_; offsets_ += stride_) first_ = offsets_[0], end_ = offsets_[1];
  }

  DEVICE int first() const { return first_; }
  DEVICE int left() const { return end_ - first_; }  // in this chunk
  DEVICE int count() const { return min(kStep, left()); }
  DEVICE int slot(const Args& args) const {
    return slot_of(first_, offsets_ - args.offsets - stride_ + BEFORE);
  }

 private:
  const int* offsets_;  // of the next chunk
  int stride_, first_, end_;
};
