// A team of 512 threads quantises a square of 128 x 128: along its rows, or transposed.
#pragma once

#include "experts/hopper/slots.cuh"
#include "cuda/ptx_hopper.cuh"

constexpr int kTeamThreads = 512, kTeamWarps = kTeamThreads / 32;
constexpr int kRows = 4, kColumns = 8;

// A thread's part of the square: 4 rows of 8 columns.
using Patch = float[kRows][kColumns];

struct alignas(16) TeamMemory {
  u32 transposed[kTile][kTile / 4];
  u32 largest[kTeamWarps][kTile / 2];  // the upper 16 bits of two columns' magnitudes
  float factors[kTile];
  u8 exponents[kTile];
};

class Team {
 public:
  DEVICE explicit Team(TeamMemory* all) : memory_(all[index()]) {}

  static DEVICE int index() { return threadIdx.x / kTeamThreads; }
  static DEVICE u32 thread() { return threadIdx.x % kTeamThreads; }
  static DEVICE int first_row() { return thread() / 16 * kRows; }
  static DEVICE int first_column() { return thread() % 16 * kColumns; }

  // Finds each column's exponent, and with `scales` writes them out.
  DEVICE void measure_columns(const Patch& patch, SlotScales* scales = nullptr) const {
    u32 pairs[kColumns / 2];
#pragma unroll
    for (int p = 0; p < kColumns / 2; ++p) {
      pairs[p] = __byte_perm(upper_bound(patch, 2 * p), upper_bound(patch, 2 * p + 1), 0x7632);
      pairs[p] = __vmaxu2(pairs[p], __shfl_xor_sync(kAllLanes, pairs[p], 16));
    }
    if (lane_index() < 16) {
      *reinterpret_cast<uint4*>(&memory_.largest[thread() / 32][first_column() / 2]) = {
          pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    sync();
    if (const int pair = thread(); pair < kTile / 2) {
      u32 both = 0;
#pragma unroll
      for (int warp = 0; warp < kTeamWarps; ++warp)
        both = __vmaxu2(both, memory_.largest[warp][pair]);
      const u32 even = exponent_for(both << 16), odd = exponent_for(both & 0xffff0000u);
      reinterpret_cast<u16*>(memory_.exponents)[pair] = even | odd << 8;
      reinterpret_cast<float2*>(memory_.factors)[pair] = {factor_for(even), factor_for(odd)};
      if (scales != nullptr) {
        reinterpret_cast<u16*>(scales->exponents)[pair] = even | odd << 8;
        scales->pairs[SlotScales::place_of_pair(pair)] = even << 7 | odd << 23;
      }
    }
    sync();
  }

  // After `measure_columns`: those of this thread's columns.
  DEVICE void column_factors(float (&factors)[kColumns]) const {
#pragma unroll
    for (int c = 0; c < kColumns; c += 4) {
      *reinterpret_cast<float4*>(factors + c) =
          *reinterpret_cast<const float4*>(memory_.factors + first_column() + c);
    }
  }

  // After `measure_columns`: the exponent of the whole square.
  DEVICE u32 square_exponent() const {
    const u32 four = reinterpret_cast<const u32*>(memory_.exponents)[lane_index()];
    const u32 two = __vmaxu4(four, four >> 16);
    return __reduce_max_sync(kAllLanes, max(two & 255, two >> 8 & 255));
  }

  // Writes column c as the 128 bytes at `to + c * stride`. `measure_columns` must come between any
  // two calls, since its barriers also keep their uses of shared memory apart.
  DEVICE void store_transposed(const Patch& patch, const float (&factors)[kColumns], char* to,
                               u32 stride) const {
    // Units of 16 bytes are swizzled by the thread's columns, against bank conflicts.
    const int word = thread() / 16, swizzle = thread() % 8 * 4;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      memory_.transposed[first_column() + c][word ^ swizzle] =
          quantize(patch[0][c], patch[1][c], patch[2][c], patch[3][c], factors[c]);
    }
    sync();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 line = half * kTile / 2 + thread() / 8, unit = thread() % 8;
      *reinterpret_cast<uint4*>(to + line * stride + unit * 16) =
          *reinterpret_cast<const uint4*>(&memory_.transposed[line][(unit ^ line / 8 % 8) * 4]);
    }
  }

 private:
  DEVICE void sync() const { named_barrier_sync(1 + index(), kTeamThreads); }

  // The largest magnitude in a column, rounded up to 16 bits, which leaves its exponent as it is.
  static DEVICE u32 upper_bound(const Patch& patch, int c) {
    return largest_of({patch[0][c], patch[1][c], patch[2][c], patch[3][c]}) + 0xffff;
  }

  TeamMemory& memory_;
};
