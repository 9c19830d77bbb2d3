// Pushes tokens: loads a row once and stores it once for each of its ranks, with its picks.
//
// A warp takes one slice of one token at a time. The gate has shown that the targets are free,
// and releases this rank's flag once every store has arrived. After a failure nothing is sent.
#include "a2a/ops/gate.cuh"
#include "a2a/ops/mover.cuh"

struct Args {
  Gate gate;
  const char* x;         // [tokens, row_bytes]
  const i64* ids;        // [tokens, top_k], or null to send rows alone
  const float* weights;  // [tokens, top_k]
  const Route* routes;   // [tokens, fanout]
  int tokens, fanout, top_k, experts_per_rank, row_bytes, slice_bytes, slices, paced;
  Rows targets[RANKS];  // slot 0 at each rank; a rank with a null `x` is left out
};

DEVICE Route route_of(const Args& args, u32 item) {
  const u32 token = item / args.slices;
  if (token >= args.tokens || lane_index() >= args.fanout) return {-1, -1};
  return args.routes[i64(token) * args.fanout + lane_index()];
}

// Each rank gets its own experts' ids, counted from 0. Other picks become -1 with no weight.
DEVICE void send_picks(const Args& args, int token, Route route, u32 lanes) {
  for (int first = 0; first < args.top_k; first += 32) {
    const int pick = first + lane_index();
    const bool real = pick < args.top_k;
    const int id = real ? args.ids[i64(token) * args.top_k + pick] : -1;
    const float weight = real ? args.weights[i64(token) * args.top_k + pick] : 0;
    for (u32 left = lanes; left != 0; left &= left - 1) {
      const int rank = __shfl_sync(kAllLanes, route.rank, __ffs(left) - 1);
      const i64 at = i64(__shfl_sync(kAllLanes, route.slot, __ffs(left) - 1)) * args.top_k + pick;
      const int local = id - rank * args.experts_per_rank;
      const bool theirs = local >= 0 && local < args.experts_per_rank;
      if (!real) continue;
      args.targets[rank].ids[at] = theirs ? local : -1;
      args.targets[rank].weights[at] = theirs ? weight : 0;
    }
  }
}

extern "C" __global__ void __launch_bounds__(1024, 1)
    dispatch(const __grid_constant__ Args args, const __grid_constant__ Status status) {
  status.mark_sm();
  if (args.gate.enter()) {
    Mover mover(args.slice_bytes, args.paced, status);
    const u32 warps = gridDim.x * (blockDim.x / 32), items = u32(args.tokens) * args.slices;
    u32 item = warp_index() * gridDim.x + blockIdx.x;
    for (Route next = route_of(args, item); item < items; item += warps) {
      const Route route = next;
      next = route_of(args, item + warps);
      char* target = route.rank < 0 ? nullptr : args.targets[route.rank].x;
      const u32 lanes = __ballot_sync(kAllLanes, target != nullptr);
      if (lanes == 0) continue;

      const int token = item / args.slices, at = item % args.slices * args.slice_bytes;
      if (at == 0 && args.ids != nullptr) send_picks(args, token, route, lanes);
      if (target != nullptr) target += i64(route.slot) * args.row_bytes + at;
      mover.move(target, args.x + i64(token) * args.row_bytes + at,
                 min(args.slice_bytes, args.row_bytes - at));
    }
    mover.finish();
  }
  args.gate.leave();
}
