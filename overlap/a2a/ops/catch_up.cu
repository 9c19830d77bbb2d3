// Holds its stream until every rank's flag has caught up with one of this rank's.
//
// It stands in for a stream's own wait, whose value would be fixed for good in a CUDA graph. It is
// one warp with no shared memory. The watchdog ends it through the failure flags; the deadline is
// for a process whose host has stopped too.
#include "a2a/ops/fault.cuh"
#include "a2a/ops/gate.cuh"

struct Args {
  Gate gate;
  Alarm alarm;
  const u32* own;  // earlier work on this stream has raised it
  i64 nanoseconds;
  u32 ahead;  // what the awaited round is beyond it
  int rank;
};

extern "C" __global__ void __launch_bounds__(32, 1)
    catch_up(const __grid_constant__ Args args, const Status status) {
  status.mark_sm();
  const u32 round = ld_acquire_sys(args.own) + args.ahead;
  for (const u64 start = nanoseconds_now();; __nanosleep(100)) {
    bool behind = false;
    for (int rank = lane_index(); rank < args.gate.ranks; rank += 32) {
      behind |= int(ld_acquire_sys(args.gate.awaited + rank * kFlagStride) - round) < 0;
    }
    if (!__any_sync(kAllLanes, behind) || !args.gate.enter()) return;
    if (__any_sync(kAllLanes, i64(nanoseconds_now() - start) > args.nanoseconds)) break;
  }
  if (lane_index() == 0) args.alarm.raise(kStuck, 0, args.rank, 0, 0);
}
