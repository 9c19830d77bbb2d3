// Pushes tokens: loads a row once and stores it once for each of its ranks, with its picks.
//
// A warp takes one slice of one token at a time. The gate has shown that the targets are free,
// and releases this rank's flag once every store has arrived. After a failure nothing is sent.
#include "a2a/ops/gate.cuh"
#include "a2a/ops/mover.cuh"

// A call's first piece is sent before the host has seen the counts. It starts at row 0 of every
// inbox, so this rank's rows there follow those of the ranks below it.
struct Early {
  const i64* counts;  // [source * stride + target], or null if the targets are exact
  int stride, sources, rank, capacity;

  // Where this rank's rows start at `target`; -1 if they do not fit.
  DEVICE int first_row(int target) const {
    if (counts == nullptr) return 0;
    const auto count = [&](int from, int to) {
      return int(
          ld_global<4>(reinterpret_cast<const char*>(counts + i64(from) * stride + to)).word[0]);
    };
    // In a mirror, what goes to rank j comes back as rank j's.
    const bool mirror = sources == 1;
    int first = 0;
#pragma unroll 8
    for (int below = 0; below < (mirror ? target : rank); ++below) {
      if (below != (mirror ? rank : target))
        first += mirror ? count(0, below) : count(below, target);
    }
    return first + count(rank, target) <= capacity ? first : -1;
  }
};

struct Args {
  Gate gate;
  Early early;
  const char* x;         // [tokens, row_bytes]
  const i64* ids;        // [tokens, top_k], or null to send rows alone
  const float* weights;  // [tokens, top_k]
  const Route* routes;   // [tokens, fanout]
  const int* first;      // null, or for each rank where slot 0 really is; -1 leaves it out
  int tokens, fanout, top_k, experts_per_rank, row_bytes, slice_bytes, slices, paced;
  // Tokens may come from several pieces, whose slots each count from 0, if they have one target.
  int piece_tokens, piece_first[16];
  Rows targets[RANKS];  // slot 0 at each rank; a rank with a null `x` is left out
};

__shared__ int first_rows[RANKS];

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
    for (int rank = threadIdx.x; rank < RANKS; rank += blockDim.x) {
      const bool wanted = args.targets[rank].x != nullptr;
      first_rows[rank] = !wanted ? -1 : args.first ? args.first[rank] : args.early.first_row(rank);
    }
    __syncthreads();
    Mover mover(args.slice_bytes, args.paced, status);
    const u32 warps = gridDim.x * (blockDim.x / 32), items = u32(args.tokens) * args.slices;
    u32 item = warp_index() * gridDim.x + blockIdx.x;
    for (Route next = route_of(args, item); item < items; item += warps) {
      Route route = next;
      next = route_of(args, item + warps);
      const int first = route.rank < 0 ? -1 : first_rows[route.rank];
      char* target = first < 0 ? nullptr : args.targets[route.rank].x;
      route.slot += first;
      const u32 lanes = __ballot_sync(kAllLanes, target != nullptr);
      if (lanes == 0) continue;

      const int token = item / args.slices, at = item % args.slices * args.slice_bytes;
      route.slot += args.piece_first[u32(token) / args.piece_tokens];
      if (at == 0 && args.ids != nullptr) send_picks(args, token, route, lanes);
      if (target != nullptr) target += i64(route.slot) * args.row_bytes + at;
      mover.move(target, args.x + i64(token) * args.row_bytes + at,
                 min(args.slice_bytes, args.row_bytes - at));
    }
    mover.finish();
  }
  args.gate.leave();
}
