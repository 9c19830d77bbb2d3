// The layout of the FP8 weight gradients' operands.
//
// FP8 matrix instructions need the summed dimension to be contiguous, and here that is the picks.
// So each 128 picks that an expert has in a chunk get a slot of [channels, 128], padded with zeros.
#pragma once

#include "experts/fp8.cuh"

// `group` is the index in `offsets` of the chunk and expert whose picks from `first` on these are.
// Each group may leave a slot unused, which saves a prefix sum.
DEVICE int slot_of(int first, int group) { return u32(first) / kTile + group; }

// The scales of 128 channels of a slot, in the forms that the two sides of a product read.
struct SlotScales {
  u8 exponents[kTile];
  // As bf16, in pairs of neighbours. A lane of the product finds four of its pairs side by side.
  u32 pairs[kTile / 2];

  static DEVICE int place_of_pair(int pair) { return pair / 16 * 16 + pair % 4 * 4 + pair / 4 % 4; }
};
