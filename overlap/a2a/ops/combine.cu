// Pulls: reads a token's row from each of its ranks and sums them, in rank order and in fp32.
//
// A warp takes one token at a time. The gate has acquired every rank's offer, and releases this
// rank's flag once all is read, which frees the sources. After a failure the result is poisoned.
#include "a2a/ops/gate.cuh"
#include "cuda/rows.cuh"

struct Args {
  Gate gate;
  Rows out;             // [tokens, ...]; the weights are summed too, if it has them
  const Route* routes;  // [tokens, fanout]
  const int* first;     // null, or for each rank where slot 0 really is
  int tokens, fanout, top_k, row_bytes;
  Rows sources[RANKS];  // slot 0 at each rank
};

DEVICE Route route_of(const Args& args, int token) {
  if (token >= args.tokens || lane_index() >= args.fanout) return {-1, -1};
  return args.routes[i64(token) * args.fanout + lane_index()];
}

extern "C" __global__ void __launch_bounds__(kSumThreads, 1)
    combine(const __grid_constant__ Args args, const Status status) {
  status.mark_sm();
  if (args.gate.enter()) {
    const int warps = gridDim.x * (blockDim.x / 32), weight_bytes = 4 * args.top_k;
    int token = warp_index() * gridDim.x + blockIdx.x;
    for (Route next = route_of(args, token); token < args.tokens; token += warps) {
      const Route route = next;
      next = route_of(args, token + warps);
      const int rank = max(route.rank, 0), slot = route.slot + (args.first ? args.first[rank] : 0);
      const auto row_in = [&](const void* rows, int bytes) {
        return route.rank < 0 ? nullptr : static_cast<const char*>(rows) + i64(slot) * bytes;
      };
      sum_rows<ELEMENT, UNIT>(args.out.x + i64(token) * args.row_bytes,
                              row_in(args.sources[rank].x, args.row_bytes), args.row_bytes);
      if (args.out.weights == nullptr) continue;
      sum_any<F32, 4>(reinterpret_cast<char*>(args.out.weights) + i64(token) * weight_bytes,
                      row_in(args.sources[rank].weights, weight_bytes),
                      __ballot_sync(kAllLanes, route.rank >= 0), weight_bytes);
    }
  } else {
    const i64 thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
    poison(args.out.x, i64(args.tokens) * args.row_bytes, thread, threads);
    poison(args.out.weights, i64(args.tokens) * args.top_k * 4, thread, threads);
  }
  args.gate.leave();
}
