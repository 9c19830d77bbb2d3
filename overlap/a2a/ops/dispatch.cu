// Pushes tokens: loads a row once and stores it once for each of its ranks, with its picks.
//
// A warp takes one slice of one token at a time. The handshake has shown that the targets are free,
// and raises this rank's signal once every store has arrived. After a failure nothing is sent.
#include "a2a/ops/handshake.cuh"
#include "a2a/ops/mover.cuh"
#include "a2a/ops/route.cuh"
#include "a2a/ops/throttle.cuh"

struct Args {
  Handshake handshake;
  Throttle throttle;
  const char* x;         // [tokens, row_bytes]
  const i64* ids;        // [tokens, top_k], or null to send rows alone
  const float* weights;  // [tokens, top_k]
  const Route* routes;   // [tokens, fanout]
  int first_token, end_token, fanout, top_k, experts_per_rank, row_bytes;
  int slice_bytes, slices, paced;
  int own;  // the rank that is left out, since it reads the tokens where they are; or -1
  char* to_x[RANKS];
  int* to_ids[RANKS];
  float* to_weights[RANKS];
};

DEVICE Route route_of(const Args& args, u32 item) {
  const u32 token = args.first_token + item / args.slices;
  if (token >= args.end_token || lane_index() >= args.fanout) return {-1, -1};
  return args.routes[i64(token) * args.fanout + lane_index()];
}

// Each rank gets its own experts' ids, counted from 0. Other picks become -1 with no weight.
DEVICE void send_picks(const Args& args, int token, Route route, u32 lanes) {
  for (int first = 0; first < args.top_k; first += 32) {
    const int pick = first + lane_index();
    const bool real = pick < args.top_k;
    const i64 id = real ? args.ids[i64(token) * args.top_k + pick] : -1;
    const float weight = real ? args.weights[i64(token) * args.top_k + pick] : 0;
    for (u32 left = lanes; left != 0; left &= left - 1) {
      const int rank = __shfl_sync(kAllLanes, route.rank, __ffs(left) - 1);
      const i64 at = i64(__shfl_sync(kAllLanes, route.row, __ffs(left) - 1)) * args.top_k + pick;
      const u64 local = id - rank * args.experts_per_rank;
      const bool theirs = local < args.experts_per_rank;
      if (!real) continue;
      args.to_ids[rank][at] = theirs ? int(local) : -1;
      args.to_weights[rank][at] = theirs ? weight : 0;
    }
  }
}

extern "C" __global__ void __launch_bounds__(1024, 1)
    dispatch(const __grid_constant__ Args args, const __grid_constant__ Status status) {
  status.mark_sm();
  if (args.handshake.acquire(status)) {
    Mover mover(args.slice_bytes, args.paced, status);
    const u32 warps = gridDim.x * (blockDim.x / 32);
    const u32 items = u32(args.end_token - args.first_token) * args.slices;
    args.throttle.start(items);
    u32 item = warp_index() * gridDim.x + blockIdx.x;
    for (Route next = route_of(args, item); item < items; item += warps) {
      const Route route = next;
      next = route_of(args, item + warps);
      const bool goes = route.rank >= 0 && route.rank != args.own;
      const u32 lanes = __ballot_sync(kAllLanes, goes);
      args.throttle.admit(item);
      if (lanes == 0) continue;

      const int token = args.first_token + item / args.slices;
      const int at = item % args.slices * args.slice_bytes;
      if (at == 0 && args.ids != nullptr) send_picks(args, token, route, lanes);
      char* target = goes ? args.to_x[route.rank] + i64(route.row) * args.row_bytes + at : nullptr;
      mover.move(target, args.x + i64(token) * args.row_bytes + at,
                 min(args.slice_bytes, args.row_bytes - at));
    }
    mover.finish();
  }
  args.handshake.release();
}
