// What the kernels that put and wait have in common. Each is one warp, with a lane for each node.
#pragma once

#include <nccl_device.h>

#include "cuda/error_record.cuh"

constexpr int kNobody = 0x7fffffff;

struct Rail {
  const ncclDevComm* comm;
  const u32* failed;  // host memory; set when the job has failed
  u64 patience;       // in nanoseconds
  int nodes, me;

  DEVICE bool has_failed() const { return ld_acquire_sys(failed) != 0; }

  // NCCL's own waits have no deadline. False if the time has run out, or the job has failed.
  template <class Done>
  DEVICE bool await(Done done) const {
    const u64 start = nanoseconds_now();
    for (u32 tries = 1; !done(); ++tries) {
      if (tries % 256 == 0 && (has_failed() || nanoseconds_now() - start > patience)) return false;
      __nanosleep(50);
    }
    return true;
  }

  // All lanes call it, each with the first node that it has found at fault, or with kNobody.
  DEVICE void report(const ErrorRecord& errors, Problem problem, int layer, int node) const {
    node = __reduce_min_sync(kAllLanes, node);
    if (node == kNobody || lane_index() > 0 || has_failed()) return;
    errors.report(problem, layer, me, node, 0);
    errors.wait_until_posted();
  }
};
