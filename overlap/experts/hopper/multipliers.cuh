// How a warpgroup adds a stage to its sums. `release` gives a stage back to the loaders.
#pragma once

#include "experts/hopper/wgmma.cuh"

DEVICE void release(Shared shared, int stage) {
  if (lane_index() < 2) mbarrier_arrive_remote(in_block(shared.stage_used(stage), lane_index()));
}

#if !FP8

// The tensor cores hold the sums, and are one stage behind the program.
class Multiplier {
 public:
  Accumulators sums = {};

  DEVICE void begin() {}

  DEVICE void add(Shared shared, int stage, int step, int warp) {
    const u64 a = describe(shared.a(stage) + warp / 4 * kBoxBytes), b = describe(shared.b(stage));
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      wgmma(sums, a + i * kNextSlice<kAAlongK>, b + i * kNextSlice<kBAlongK>, step + i > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) release(shared, last_stage_);
    last_stage_ = stage;
  }

  DEVICE void end(Shared shared, int steps) {
    wgmma_wait<0>();
    settle(sums);
    if (steps > 0) release(shared, last_stage_);
  }

 private:
  int last_stage_ = 0;
};

#else

// The tensor cores keep only about 14 bits of an FP8 sum. So they multiply half a stage from zero,
// and the threads scale that and add it up in fp32, while the other warpgroup has the tensor cores.
class Multiplier {
 public:
  Accumulators sums;

  DEVICE void begin() {
#pragma unroll
    for (float& sum : sums) sum = 0;
  }

  DEVICE void add(Shared shared, int stage, int step, int warp) {
    const u64 a = describe(shared.a(stage) + warp / 4 * kBoxBytes), b = describe(shared.b(stage));
    const u32 scales = shared.scales(stage), row = warp * 16 + lane_index() / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float part[64];
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u64 next = i * kNextSlice<true>;
        wgmma(part, a + next, b + half * (2 * kBoxBytes / 16) + next, i > 0);
      }
      wgmma_commit();
      if (half == 0) read_exponents(scales, row, step);
      float upper = scale(upper_), lower = scale(lower_);
      if constexpr (!kOverPicks) upper *= scale(wide_[half]), lower *= scale(wide_[half]);
      wgmma_wait<0>();
      settle(part);
      if (!kOverPicks && half == 1) release(shared, stage);
      if constexpr (kOverPicks) scale_columns(part, scales + kTile + half * 2 * kTile);
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[64 * half + i] += part[i] * (i / 2 % 2 ? lower : upper);
      settle(sums);
    }
    if constexpr (kOverPicks) __syncwarp(), release(shared, stage);
  }

  DEVICE void end(Shared, int) {}

 private:
  static DEVICE float scale(u32 exponents) { return power_of_two(exponents & 255); }

  // Leaves this step's in the lowest bytes. See `Shared::scales`.
  DEVICE void read_exponents(u32 scales, u32 row, int step) {
    if constexpr (kOverPicks) {
      upper_ = ld_shared_byte(scales + row), lower_ = ld_shared_byte(scales + row + 8);
    } else if (step % 4 == 0) {
      upper_ = ld_shared_word(scales + 4 * row), lower_ = ld_shared_word(scales + 4 * (row + 8));
      wide_[0] = ld_shared_word(scales + 4 * kTileM),
      wide_[1] = ld_shared_word(scales + 4 * kTileM + 4);
    } else {
      upper_ >>= 8, lower_ >>= 8, wide_[0] >>= 8, wide_[1] >>= 8;
    }
  }

  static DEVICE void scale_columns(float (&part)[64], u32 pairs) {
#pragma unroll
    for (int j = 0; j < 16; j += 4) {
      const Unit<16> four = ld_shared(pairs + 16 * j + lane_index() % 4 * 16);
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        float pair[2];
        BF16::unpack(four.word[w], pair);
#pragma unroll
        for (int i = 0; i < 4; ++i) part[4 * (j + w) + i] *= pair[i % 2];
      }
    }
  }

  u32 upper_ = 0, lower_ = 0, wide_[2] = {};
};

#endif
