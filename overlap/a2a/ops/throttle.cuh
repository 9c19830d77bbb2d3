// Holds a transfer to the rate of a slower link: each item waits until that link would have carried
// it. Only a mirror with `link_gb_s` compiles it in.
//
// A warp waits for nothing but the clock, so the wait is bounded by the transfer's size.
#pragma once

#include "cuda/ptx.cuh"

struct Throttle {
  const int* starts;  // where the transfer's rows start, and where the next one's do
  float nanoseconds;  // for each of those rows
  int padding;

#if THROTTLED
  // Run by the whole block, before its first item. The items share the rows evenly.
  DEVICE void start(u32 items) const {
    if (threadIdx.x == 0) {
      clock() = {nanoseconds_now(), max(starts[1] - starts[0], 0) * nanoseconds / max(items, 1u)};
    }
    __syncthreads();
  }

  // If the clock has been set back, the difference wraps round and ends the wait.
  DEVICE void admit(u32 item) const {
    const u64 due = (item + 1) * clock().each;
    while (nanoseconds_now() - clock().started < due) __nanosleep(100);
  }

  struct Clock {
    u64 started;
    float each;
  };

  static DEVICE Clock& clock() {
    __shared__ Clock clock;
    return clock;
  }
#else
  DEVICE void start(u32) const {}
  DEVICE void admit(u32) const {}
#endif
};
