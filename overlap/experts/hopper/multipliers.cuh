// How a warpgroup adds a stage to its sums. `release` gives a stage back to the loaders.
#pragma once

#include "experts/hopper/wgmma.cuh"

// A warp's arrivals on a stage's two barriers. In FP8 each thread reads scales from its own block's
// stage, so each arrives there: racecheck does not follow one lane's arrival for the whole warp.
constexpr int kReleasesOfWarp = kFp8 ? 32 + 1 : 2;

DEVICE void release(Shared shared, int stage) {
  const u32 used = shared.stage_used(stage);
  if constexpr (kFp8) {
    mbarrier_arrive(used);
    if (lane_index() == 0) mbarrier_arrive_remote(in_block(used, cluster_rank() ^ 1));
  } else if (lane_index() < 2) {
    mbarrier_arrive_remote(in_block(used, lane_index()));
  }
}

// A multiplying warp's place in the ring.
struct Feed {
  const Shared shared;
  const Status& status;
  const int warp;
  Ring ring = {};
  // The descriptors' lower words. They are carried along, since working them out from the stage
  // takes a chain of slow uniform instructions.
  u32 a = describe(shared.a(0) + warp / 4 * kBoxBytes), b = describe(shared.b(0));

  DEVICE void wait() const {
    mbarrier_wait_acquire_cta(shared.stage_loaded(ring.stage), ring.parity, status);
  }

  DEVICE void advance() {
    ring.advance();
    const int moved = (ring.stage == 0 ? 1 - kStages : 1) * (kStageBytes / 16);
    a += moved, b += moved;
  }
};

// 16-bit operands. The tensor cores hold the sums, and are one stage behind the program.
class PlainMultiplier {
 public:
  Accumulators sums = {};

  DEVICE void add(Feed& feed, int step) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      wgmma(sums, feed.a + i * kNextSlice<kAAlongK>, feed.b + i * kNextSlice<kBAlongK>,
            step + i > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) release(feed.shared, last_stage_);
    last_stage_ = feed.ring.stage;
    feed.advance();
  }

  DEVICE void end(Shared shared, int steps) {
    wgmma_wait<0>();
    settle(sums);
    if (steps > 0) release(shared, last_stage_);
    // An expert with no picks takes no step, so the accumulators hold another tile's sums.
    if (kOverPicks && steps == 0) {
#pragma unroll
      for (float& sum : sums) sum = 0;
      settle(sums);
    }
  }

 private:
  int last_stage_ = 0;
};

// The tensor cores keep only about 14 bits of an FP8 sum. So they multiply half a stage from zero,
// and the threads scale that and add it up in fp32, while the other warpgroup has the tensor cores.
//
// That lasts only 256 cycles. So all else is done while the warpgroup's own half is under way, even
// the wait for the next stage. `add` calls `meanwhile(half)` then, before it touches those sums.
struct Fp8Sums {
  float sums[128] = {};
  // What a finished tile's upper and lower row still have to be multiplied by.
  float row_factors[2] = {1, 1};

  DEVICE void begin(const Feed& feed, int steps) {
    if (steps > 0) feed.wait();
  }

  static DEVICE void start_half(float (&part)[64], const Feed& feed, int half) {
    const u32 a = feed.a, b = feed.b + half * (2 * kBoxBytes / 16);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      wgmma_fp8(part, a + i * kNextSlice<true>, b + i * kNextSlice<true>, i > 0);
    wgmma_commit();
  }

  static DEVICE u32 upper_row(int warp) { return warp * 16 + lane_index() / 4; }
  // Whether an accumulator belongs to the thread's upper row or to its lower one.
  static constexpr DEVICE int row_of(int i) { return i / 2 % 2; }
};

// Each row has a scale, and all columns of a half share one.
class RowsMultiplier : public Fp8Sums {
 public:
  DEVICE void begin(const Feed& feed, int steps) {
    Fp8Sums::begin(feed, steps);
    read_exponents(feed, 0);
  }

  template <class Meanwhile>
  DEVICE void add(Feed& feed, int step, int steps, Meanwhile meanwhile) {
    const int stage = feed.ring.stage;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float part[64];
      start_half(part, feed, half);
      meanwhile(half);
      const float wide = power_of_two(halves_[half] & 255);
      float scales[] = {power_of_two(rows_[0] & 255) * wide, power_of_two(rows_[1] & 255) * wide};
      settle(scales);
      if (half == 1) {
        feed.advance();
        if (step + 1 < steps) feed.wait(), read_exponents(feed, step + 1);
      }
      wgmma_wait<0>();
      settle(part);
      if (half == 1) release(feed.shared, stage);
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[64 * half + i] += part[i] * scales[row_of(i)];
      settle(sums);
    }
  }

  DEVICE void end() {}

 private:
  // Leaves the step's in the lowest bytes.
  DEVICE void read_exponents(const Feed& feed, int step) {
    if (step % 4 == 0) {
      const u32 scales = feed.shared.scales(feed.ring.stage), row = upper_row(feed.warp);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        rows_[i] = ld_shared_word(scales + 4 * (row + 8 * i));
        halves_[i] = ld_shared_word(scales + 4 * (kTileM + i));
      }
    } else {
      rows_[0] >>= 8, rows_[1] >>= 8, halves_[0] >>= 8, halves_[1] >>= 8;
    }
  }

  u32 rows_[2] = {}, halves_[2] = {};
};

// Each row and each column has a scale. Two multiplications for each number would keep the tensor
// cores waiting. So a row's sums are held in units of its current scale, and converted to the next
// while the tensor cores work.
class PicksMultiplier : public Fp8Sums {
  // A unit stays within 2^48 of the row's largest so far, or its sums could overflow. Numbers
  // below that come out too large, but still far too small to show in the sum.
  static constexpr int kRange = 48;

 public:
  DEVICE void begin(const Feed& feed, int steps) {
    Fp8Sums::begin(feed, steps);
    units_[0] = units_[1] = least_[0] = least_[1] = 1;
    if (steps > 0) read_exponents(feed);
  }

  template <class Meanwhile>
  DEVICE void add(Feed& feed, int step, int steps, Meanwhile meanwhile) {
    const int stage = feed.ring.stage;
    const u32 scales = feed.shared.scales(stage);
    float ratios[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float part[64];
      start_half(part, feed, half);
      meanwhile(half);
      if (half == 0) change_units(ratios);
      Unit<16> pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] = ld_shared(scales + (1 + 2 * half) * kTile + 64 * j + lane_index() % 4 * 16);
      }
      // The branch also keeps the assembler from moving this in between the matrix instructions.
      if (__any_sync(kAllLanes, ratios[0] != 1 || ratios[1] != 1)) {
#pragma unroll
        for (int i = 0; i < 64; ++i) sums[64 * half + i] *= ratios[row_of(i)];
        settle(sums);
      }
      if (half == 1) {
        feed.advance();
        if (step + 1 < steps) feed.wait(), read_exponents(feed);
      }
      wgmma_wait<0>();
      settle(part);
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        float pair[2];
        BF16::unpack(pairs[i / 16].word[i / 4 % 4], pair);
        sums[64 * half + i] += part[i] * pair[i % 2];
      }
      settle(sums);
    }
    release(feed.shared, stage);
  }

  DEVICE void end() {
#pragma unroll
    for (int i = 0; i < 2; ++i) row_factors[i] = power_of_two(units_[i]);
  }

 private:
  DEVICE void read_exponents(const Feed& feed) {
    const u32 upper = feed.shared.scales(feed.ring.stage) + upper_row(feed.warp);
    exponents_[0] = ld_shared_byte(upper), exponents_[1] = ld_shared_byte(upper + 8);
  }

  DEVICE void change_units(float (&ratios)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int unit = max(exponents_[i], least_[i]);
      ratios[i] = power_of_two(max(units_[i] - unit + 127, 0));
      units_[i] = unit, least_[i] = max(least_[i], unit - kRange);
    }
  }

  int exponents_[2], units_[2], least_[2];  // the last two are exponents too
};
