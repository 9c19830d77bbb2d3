// How a kernel reports what the host, which has not waited for it, cannot see.
#pragma once

#include "cuda/ptx.cuh"

enum Problem : u32 { kNone, kBadId, kFull, kOutOfStep, kLate };

// All lie in host memory, and only this rank writes them.
struct ErrorRecord {
  u32* fields;        // those of `Fault` in faults.py; null if the host looks for itself
  u32* failed;        // this rank's failure flag, or null
  const u32* posted;  // null, or set by the host once the whole job can see the failure

  // Run by one thread of a block. The first error stays.
  DEVICE void report(Problem problem, int layer, int rank, i64 found, int limit) const {
    if (ld_acquire_sys(fields) != kNone) return;
    fields[1] = layer, fields[2] = rank, fields[4] = limit;
    fields[3] = min(max(found, -0x7fffffffll), 0x7fffffffll);
    st_release_sys(fields, problem);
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
