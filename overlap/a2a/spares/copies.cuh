// One tensor of a rank's experts, and where the copies of each have theirs.
#pragma once

#include "cuda/ptx.cuh"

struct Copies {
  const int* table;  // [ranks, slots]: each slot's logical expert, or -1
  char* own;         // [local, bytes]
  char* pools[32];   // each rank's [slots, bytes]
  i64 bytes;
  int ranks, rank, local, slots;

  // Calls `work(own, copy)` once for each of this rank's experts that has copies. Lane r gets the
  // copy at rank r, or null: a rank has at most one of each expert. The whole warp runs it.
  template <class Work>
  DEVICE void for_each_lent(Work work) const {
#pragma unroll 1
    for (int entry = 0; entry < ranks * slots; ++entry) {
      const int expert = table[entry];
      if (expert < rank * local || expert >= (rank + 1) * local) continue;
      char* copy = nullptr;
#pragma unroll 1
      for (int slot = 0; slot < slots && lane_index() < ranks; ++slot) {
        if (table[lane_index() * slots + slot] == expert) copy = pools[lane_index()] + slot * bytes;
      }
      const int first_holder = __ffs(__ballot_sync(kAllLanes, copy != nullptr)) - 1;
      if (first_holder == entry / slots) work(own + (expert - rank * local) * bytes, copy);
    }
  }
};
