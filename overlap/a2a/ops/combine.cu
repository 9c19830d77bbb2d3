// Pulls: reads a token's row from each of its ranks and sums them, in rank order and in fp32.
//
// A warp takes one token at a time. The handshake has acquired every rank's results. This rank's
// own lie in the output already, and a lane reads each of their units before it writes it. After a
// failure the output is poisoned.
#include "a2a/ops/handshake.cuh"
#include "a2a/ops/route.cuh"
#include "a2a/ops/throttle.cuh"
#include "cuda/rows.cuh"

struct Args {
  Handshake handshake;
  Throttle throttle;
  char* x;              // [tokens, row_bytes]
  float* weights;       // [tokens, top_k], or null to sum rows alone
  const Route* routes;  // [tokens, fanout]
  int first_token, end_token, fanout, top_k, row_bytes;
  int own;     // the rank whose results are in the output; or -1
  int padded;  // whether tokens with no route are left as they are
  const char* from_x[RANKS];
  const char* from_weights[RANKS];
};

DEVICE Route route_of(const Args& args, int token) {
  if (token >= args.end_token || lane_index() >= args.fanout) return {-1, -1};
  return args.routes[i64(token) * args.fanout + lane_index()];
}

extern "C" __global__ void __launch_bounds__(kSumThreads, 1)
    combine(const __grid_constant__ Args args, const Status status) {
  status.mark_sm();
  const int weight_bytes = 4 * args.top_k;
  char* const weights = reinterpret_cast<char*>(args.weights);
  if (args.handshake.acquire(status)) {
    const int warps = gridDim.x * (blockDim.x / 32);
    args.throttle.start(args.end_token - args.first_token);
    int token = args.first_token + warp_index() * gridDim.x + blockIdx.x;
    for (Route next = route_of(args, token); token < args.end_token; token += warps) {
      const Route route = next;
      next = route_of(args, token + warps);
      args.throttle.admit(token - args.first_token);
      if (args.padded && __all_sync(kAllLanes, route.rank < 0)) continue;
      const auto source = [&](const char* const* buffers, const char* out, int bytes) {
        if (route.rank < 0) return static_cast<const char*>(nullptr);
        return route.rank == args.own ? out : buffers[route.rank] + i64(route.row) * bytes;
      };
      char* out = args.x + i64(token) * args.row_bytes;
      sum_rows<ELEMENT, UNIT>(out, source(args.from_x, out, args.row_bytes), args.row_bytes);
      if (weights == nullptr) continue;
      out = weights + i64(token) * weight_bytes;
      sum_any<F32, 4>(out, source(args.from_weights, out, weight_bytes),
                      __ballot_sync(kAllLanes, route.rank >= 0), weight_bytes);
    }
  } else {
    const i64 first = args.first_token, tokens = args.end_token - first;
    poison(args.x + first * args.row_bytes, tokens * args.row_bytes);
    if (weights != nullptr) poison(weights + first * weight_bytes, tokens * weight_bytes);
  }
  args.handshake.release();
}
