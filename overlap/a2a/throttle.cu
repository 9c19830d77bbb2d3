// Makes a transfer last as long as it would on a slower link. One thread runs before the transfer
// and notes the time; one runs after it, on the same stream, and waits out the rest.
//
// It waits for nothing but the clock, so the wait is bounded by `nanoseconds`.
#include "cuda/ptx.cuh"

struct Args {
  u64* started;
  i64 nanoseconds;  // negative: note the time
};

extern "C" __global__ void __launch_bounds__(32, 1)
    throttle(const __grid_constant__ Args args, const Status status) {
  status.mark_sm();
  if (args.nanoseconds < 0) {
    *args.started = nanoseconds_now();
    return;
  }
  // If the clock has been set back, the difference wraps round and ends the wait.
  for (const u64 started = *args.started; nanoseconds_now() - started < u64(args.nanoseconds);) {
    __nanosleep(200);
  }
}
