// Puts the first rows of one slot to each other node, and adds one to this node's signal there.
//
// A signal covers all earlier puts to its node, so only the last one carries it. NCCL waits with no
// deadline when its queue is full. So each put counts itself off when it has left, and none starts
// while kMostInFlight to its node have not. With no runs the kernel only waits until all have left.
#include "a2a/puts/rail.cuh"

constexpr u64 kMostInFlight = 16, kMostBytes = 1 << 30;

struct Args {
  Rail rail;
  ErrorRecord errors;
  ncclWindow_t window;
  const int* slots;  // [2, nodes]: the slot that goes to each node, and where it lands there
  const int* rows;   // [nodes], or null for whole slots
  u64* started;      // [nodes]: the puts so far
  i64 source[2], target[2], row_bytes[2];
  int runs, slot_rows, signal, padding;
};

DEVICE bool put_to(const Args& args, const ncclGin& gin, int node) {
  const Rail& rail = args.rail;
  const auto await_left = [&](u64 puts) {
    return rail.await([&] { return i64(gin.readCounter(node) - puts) >= 0; });
  };
  if (args.runs == 0) return await_left(args.started[node]);

  const ncclTeam team = ncclTeamWorld(*rail.comm);
  const ncclGin_SignalInc signal{u32(args.signal * rail.nodes + rail.me)};
  const ncclGin_CounterInc counter{u32(node)};
  // At least one, so that there is a put to carry the signal. After a failure it may be anything.
  const i64 rows = args.rows ? min(max(args.rows[node], 1), args.slot_rows) : args.slot_rows;
#pragma unroll 1
  for (int run = 0; run < args.runs; ++run) {
    const u64 slot_bytes = args.slot_rows * args.row_bytes[run];
    const u64 from = args.source[run] + args.slots[node] * slot_bytes;
    const u64 to = args.target[run] + args.slots[rail.nodes + node] * slot_bytes;
    for (u64 at = 0, end = rows * args.row_bytes[run]; at < end; at += kMostBytes) {
      if (!await_left(atomicAdd(args.started + node, 1) + 1 - kMostInFlight)) return false;
      const u64 bytes = end - at < kMostBytes ? end - at : kMostBytes;
      if (run == args.runs - 1 && at + bytes == end) {
        gin.put(team, node, args.window, to + at, args.window, from + at, bytes, signal, counter);
      } else {
        gin.put(team, node, args.window, to + at, args.window, from + at, bytes, ncclGin_None{},
                counter);
      }
    }
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(32)
    put(const __grid_constant__ Args args, const Status status) {
  status.mark_sm();
  const Rail& rail = args.rail;
  const ncclGin gin{*rail.comm, 0};
  int late = kNobody;
  if (!rail.has_failed()) {
    fence_acq_rel_sys();  // the network card reads what earlier kernels have written
    for (int node = lane_index(); node < rail.nodes && late == kNobody; node += 32) {
      if (node != rail.me && !put_to(args, gin, node)) late = node;
    }
  }
  if (args.runs > 0) rail.report(args.errors, kLate, args.signal, late);
}
