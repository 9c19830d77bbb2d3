// How a kernel reports what the host, which has not waited for it, cannot see.
#pragma once

#include "cuda/ptx.cuh"

enum Problem : u32 { kNone, kBadId, kFull, kChunkFull, kStuck, kOutOfStep };

// All lie in host memory, and only this rank writes them.
struct Alarm {
  u32* fault;         // the fields of `Fault` in capacity.py
  u32* failed;        // this rank's flag, or null
  const u32* posted;  // null, or set by the host once the whole job can see the failure

  // Run by one thread. The first fault stays.
  DEVICE void raise(Problem problem, int layer, int rank, int found, int limit) const {
    if (ld_acquire_sys(fault) != kNone) return;
    fault[1] = layer, fault[2] = rank, fault[3] = found, fault[4] = limit;
    st_release_sys(fault, problem);
    if (failed != nullptr) st_release_sys(failed, 1);
  }

  // Poisoned results must not reach a rank of another expert group before the news does.
  DEVICE void wait_until_posted() const {
    constexpr u64 kPatience = 10'000'000'000;
    const u64 start = nanoseconds_now();
    while (posted && ld_acquire_sys(posted) == 0 && nanoseconds_now() - start < kPatience)
      __nanosleep(1000);
  }
};
