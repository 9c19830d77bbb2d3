// Makes a transfer last as long as it would on a slower link. One thread runs before the transfer
// and notes the time; one runs after it, on the same stream, and waits out the rest.
//
// It waits for nothing but the clock, so the wait is bounded by the transfer's size.
#include "cuda/ptx.cuh"

struct Args {
  u64* started;
  const int* starts;  // null, or where the transfer's rows start and where the next one's do
  i64 rows;           // if `starts` is null
  float nanoseconds;  // for each row; negative: note the time
  int padding;
};

extern "C" __global__ void __launch_bounds__(32, 1)
    throttle(const __grid_constant__ Args args, const Status status) {
  status.mark_sm();
  if (args.nanoseconds < 0) {
    *args.started = nanoseconds_now();
    return;
  }
  const i64 rows = args.starts ? max(args.starts[1] - args.starts[0], 0) : args.rows;
  const u64 started = *args.started, nanoseconds = rows * args.nanoseconds;
  // If the clock has been set back, the difference wraps round and ends the wait.
  while (nanoseconds_now() - started < nanoseconds) __nanosleep(200);
}
