// Holds its stream back until one more put of a signal has come from every other node.
//
// The count lies on the device, so each replay of a graph waits for the next.
#include "a2a/puts/rail.cuh"

struct Args {
  Rail rail;
  ErrorRecord errors;
  u64* awaited;     // [signals]: the waits so far
  const i64* tags;  // null, or [nodes, 2]: the first of each must be `tag`
  i64 tag;
  int signal, layer;
};

extern "C" __global__ void __launch_bounds__(32)
    wait(const __grid_constant__ Args args, const Status status) {
  status.mark_sm();
  const Rail& rail = args.rail;
  const ncclGin gin{*rail.comm, 0};
  const u64 count = args.awaited[args.signal] + 1;
  int late = kNobody, stranger = kNobody;
  for (int node = lane_index(); node < rail.nodes && late == kNobody; node += 32) {
    if (node == rail.me) continue;
    if (!rail.await([&] { return gin.readSignal(args.signal * rail.nodes + node) >= count; })) {
      late = node;
    } else if (args.tags != nullptr && __ldcv(args.tags + 2 * node) != args.tag) {
      stranger = min(stranger, node);
    }
  }
  __syncwarp();
  if (lane_index() == 0) args.awaited[args.signal] = count;
  rail.report(args.errors, kLate, args.signal, late);
  rail.report(args.errors, kOutOfStep, args.layer, stranger);
}
