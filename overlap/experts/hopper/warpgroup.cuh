// What a multiplying warpgroup does with one tile after another.
#pragma once

#include "experts/hopper/epilogue.cuh"
#include "experts/hopper/multipliers.cuh"

class PlainWarpgroup {
 public:
  DEVICE PlainWarpgroup(u32 panel, int warp) : epilogue_(panel, warp) {}

  DEVICE void multiply(const Args& args, const Tile& tile, Feed& feed) {
    // A slice can outlast a step. So the slices are spread over the tile, and the warpgroups take
    // theirs in turn: while one writes, the other has the tensor cores.
    const int spacing = max(1, tile.steps / Epilogue::kAllSlices);
    int next_slice = feed.warp / 4 * (spacing / 2);
    for (int step = 0; step < tile.steps; ++step) {
      feed.wait();
      const bool writes = step == next_slice && epilogue_.busy();
      if (writes) epilogue_.fetch_slice(args);
      multiplier_.add(feed, step);
      if (writes) epilogue_.write_slice(args), next_slice += spacing;
    }
    multiplier_.end(feed.shared, tile.steps);
    epilogue_.finish(args);
    epilogue_.begin(args, tile, multiplier_.sums);
  }

  DEVICE void end(const Args& args) { epilogue_.end(args); }

 private:
  PlainMultiplier multiplier_;
  Epilogue epilogue_;
};

// No registers are free to hold a finished tile. So it stays in the sums, and each half is written
// while the tensor cores make that half of the next tile's first step.
template <class Multiplier>
class Fp8Warpgroup {
 public:
  DEVICE Fp8Warpgroup(u32 panel, int warp) : writer_(panel, warp) {}

  DEVICE void multiply(const Args& args, const Tile& tile, Feed& feed) {
    multiplier_.begin(feed, tile.steps);
    if (kOverPicks && tile.steps == 0) {
      write(args, 0), write(args, 1);
    } else {
      multiplier_.add(feed, 0, tile.steps, [&](int half) { write(args, half); });
    }
#pragma unroll 1
    for (int step = 1; step < tile.steps; ++step) {
      multiplier_.add(feed, step, tile.steps, [](int) {});
    }
    multiplier_.end();
    finished_ = tile;
  }

  // The panel must outlast what reads it.
  DEVICE void end(const Args& args) { write(args, 0), write(args, 1), writer_.wait_until_read(); }

 private:
  // Leaves those sums at zero.
  DEVICE void write(const Args& args, int half) {
    float* sums = multiplier_.sums + 64 * half;
    u32 words[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      float pair[] = {sums[2 * i], sums[2 * i + 1]};
      if constexpr (kOverPicks) {
        const float factor = multiplier_.row_factors[Multiplier::row_of(2 * i)] * args.scale;
        pair[0] *= factor, pair[1] *= factor;
      }
      words[i] = Element::pack(pair);
      sums[2 * i] = sums[2 * i + 1] = 0;
    }
    writer_.fill(words);
    if (finished_.rows > 0) writer_.write(args, finished_, half, 0);
  }

  Multiplier multiplier_;
  BoxWriter writer_;
  Tile finished_ = {};
};

template <Product>
struct WarpgroupOf {
  using Type = PlainWarpgroup;
};
template <>
struct WarpgroupOf<Product::Fp8Rows> {
  using Type = Fp8Warpgroup<RowsMultiplier>;
};
template <>
struct WarpgroupOf<Product::Fp8Picks> {
  using Type = Fp8Warpgroup<PicksMultiplier>;
};
