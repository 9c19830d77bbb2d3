// How a kernel reports what the host, which has not waited for it, cannot see.
#pragma once

#include "cuda/ptx.cuh"

enum Problem : u32 { kNone, kBadId, kFull, kChunkFull, kStuck };

// Both lie in host memory, and only this rank writes them.
struct Alarm {
  u32* fault;   // the fields of `Fault` in capacity.py
  u32* failed;  // this rank's flag, or null

  // Run by one thread. The first fault stays.
  DEVICE void raise(Problem problem, int layer, int rank, int found, int limit) const {
    if (ld_acquire_sys(fault) != kNone) return;
    fault[1] = layer, fault[2] = rank, fault[3] = found, fault[4] = limit;
    st_release_sys(fault, problem);
    if (failed != nullptr) st_release_sys(failed, 1);
  }
};
