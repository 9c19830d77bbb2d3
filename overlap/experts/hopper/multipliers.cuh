// How a warpgroup adds a stage to its sums. `release` gives a stage back to the loaders.
#pragma once

#include "experts/hopper/wgmma.cuh"

DEVICE void release(Shared shared, int stage) {
  if (lane_index() < 2) mbarrier_arrive_remote(in_block(shared.stage_used(stage), lane_index()));
}

// 16-bit operands. The tensor cores hold the sums, and are one stage behind the program.
class PlainMultiplier {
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

// The tensor cores keep only about 14 bits of an FP8 sum. So they multiply half a stage from zero,
// and the threads scale that and add it up in fp32, while the other warpgroup has the tensor cores.
struct Fp8Sums {
  float sums[128];

  DEVICE void begin() {
#pragma unroll
    for (float& sum : sums) sum = 0;
  }

  static DEVICE void start_half(float (&part)[64], Shared shared, int stage, int half, int warp) {
    const u64 a = describe(shared.a(stage) + warp / 4 * kBoxBytes);
    const u64 b = describe(shared.b(stage)) + half * (2 * kBoxBytes / 16);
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
  DEVICE void add(Shared shared, int stage, int step, int warp) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float part[64];
      start_half(part, shared, stage, half, warp);
      if (half == 0) read_exponents(shared.scales(stage), upper_row(warp), step);
      const float wide = power_of_two(halves_[half] & 255);
      const float scales[] = {power_of_two(rows_[0] & 255) * wide,
                              power_of_two(rows_[1] & 255) * wide};
      wgmma_wait<0>();
      settle(part);
      if (half == 1) release(shared, stage);
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[64 * half + i] += part[i] * scales[row_of(i)];
      settle(sums);
    }
  }

  DEVICE void end(Shared, int) {}

 private:
  // Leaves this step's in the lowest bytes.
  DEVICE void read_exponents(u32 scales, u32 row, int step) {
    if (step % 4 == 0) {
      rows_[0] = ld_shared_word(scales + 4 * row),
      rows_[1] = ld_shared_word(scales + 4 * (row + 8));
      halves_[0] = ld_shared_word(scales + 4 * kTileM),
      halves_[1] = ld_shared_word(scales + 4 * kTileM + 4);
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
  DEVICE void begin() {
    Fp8Sums::begin();
    units_[0] = units_[1] = least_[0] = least_[1] = 1;
  }

  DEVICE void add(Shared shared, int stage, int, int warp) {
    float ratios[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float part[64];
      start_half(part, shared, stage, half, warp);
      if (half == 0) change_units(shared.scales(stage) + upper_row(warp), ratios);
      Unit<16> pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] = ld_shared(shared.scales(stage) + (1 + 2 * half) * kTile + 64 * j +
                             lane_index() % 4 * 16);
      }
      // The branch also keeps the assembler from moving this in between the matrix instructions.
      if (__any_sync(kAllLanes, ratios[0] != 1 || ratios[1] != 1)) {
#pragma unroll
        for (int i = 0; i < 64; ++i) sums[64 * half + i] *= ratios[row_of(i)];
        settle(sums);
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
    __syncwarp();
    release(shared, stage);
  }

  DEVICE void end(Shared, int) {
#pragma unroll
    for (int i = 0; i < 128; ++i) sums[i] *= power_of_two(units_[row_of(i)]);
  }

 private:
  DEVICE void change_units(u32 exponents, float (&ratios)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int unit = max(int(ld_shared_byte(exponents + 8 * i)), least_[i]);
      ratios[i] = power_of_two(max(units_[i] - unit + 127, 0));
      units_[i] = unit, least_[i] = max(least_[i], unit - kRange);
    }
  }

  int units_[2], least_[2];  // exponents
};

template <Product>
struct MultiplierOf {
  using Type = PlainMultiplier;
};
template <>
struct MultiplierOf<Product::Fp8Rows> {
  using Type = RowsMultiplier;
};
template <>
struct MultiplierOf<Product::Fp8Picks> {
  using Type = PicksMultiplier;
};
