// Gives each token a row at each of its ranks, from every rank's counts.
//
// A rank's received rows lie piece after piece. Inside a piece come those of the rank just below
// it, then those of the next one down, and so on round the ring, each rank's in token order. Its
// own tokens get no room there, unless `own` is -1: they then come first. With `packed`, the rows
// are those of a send buffer that holds one piece at a time, by target.
//
// The first block works out where each piece starts at each rank. Then all blocks write their
// tokens' routes. A row past the `room` gets no route, so no buffer is ever overrun: the host sees
// the same counts, and sends again when it has made room.
#include "cuda/error_record.cuh"
#include "a2a/ops/handshake.cuh"
#include "a2a/ops/picks.cuh"

struct Args {
  Handshake handshake;
  ErrorRecord errors;
  Picks picks;
  const i64* tallies;  // as count.cu left them
  const i64* counts;   // [source * source_stride + (record * pieces + piece) * width]
  const u32* stamps;   // rank 0's, beside its signals; or null
  int* scratch;        // [2, pieces, ranks]: this rank's first row at a target, and all ranks' rows
  Route* routes;       // [tokens, fanout]
  int* starts;         // [pieces + 1]: where each piece's rows lie on this rank; or null
  int source_stride, fanout, rank, packed, room;
  int own;       // the rank whose tokens get no rows; or -1
  int capacity;  // the picks that a rank holds, if there is an error record
  u32 stamp;
  int layer;
};

// Adds up what all ranks send to each target in each piece. `loads` gets each target's picks.
DEVICE void add_sources(const Args& args, int* loads) {
  const Picks& picks = args.picks;
  const int tasks = picks.pieces * picks.ranks;
  const int at_home = args.own < 0 ? -1 : picks.record_of(args.own);
  for (int task = threadIdx.x; task < tasks; task += blockDim.x) {
    const int piece = task / picks.ranks, target = task % picks.ranks;
    const int mine = picks.record_of(target);
    int before = 0, all = 0, load = 0;
#pragma unroll 8
    for (int record = 0; record < picks.ranks; ++record) {
      const int source = target - record + (target < record ? picks.ranks : 0);
      const i64* counts = args.counts + i64(source) * args.source_stride +
                          (record * picks.pieces + piece) * picks.width;
      const int rows = record == at_home ? 0 : __ldcg(counts + kRows);
      before += record < mine ? rows : 0, all += rows;
      if (args.errors.fields != nullptr) load += __ldcg(counts + kPicks);
    }
    args.scratch[task] = before, args.scratch[tasks + task] = all;
    atomicAdd(&loads[target], load);
  }
}

DEVICE void add_pieces(const Args& args, bool healthy) {
  const Picks& picks = args.picks;
  const int tasks = picks.pieces * picks.ranks;
  for (int target = threadIdx.x; target < picks.ranks; target += blockDim.x) {
    const bool here = target == args.rank;
    int start = 0;
    for (int piece = 0; piece <= picks.pieces; ++piece) {
      if (here && args.starts != nullptr) args.starts[piece] = healthy ? min(start, args.room) : 0;
      if (piece == picks.pieces) break;
      int* first = args.scratch + piece * picks.ranks + target;
      *first = target == args.own ? 0 : *first + (args.packed ? 0 : start);
      start += first[tasks];
    }
  }
}

// Every rank reads the same counts, so all find the same. A graph's replay has no host to look.
DEVICE bool is_sound(const Args& args, const int* loads) {
  __shared__ int stranger, full;
  const int ranks = args.picks.ranks;
  if (threadIdx.x == 0) stranger = full = ranks;
  __syncthreads();
  for (int rank = threadIdx.x; rank < ranks; rank += blockDim.x) {
    const u32 stamp = ld_acquire_sys(args.stamps + rank * args.handshake.stride);
    if (stamp != args.stamp) atomicMin(&stranger, rank);
    if (loads[rank] > args.capacity) atomicMin(&full, rank);
  }
  __syncthreads();
  if (threadIdx.x == 0 && stranger < ranks) {
    args.errors.report(kOutOfStep, args.layer, args.rank, stranger, 0);
  } else if (threadIdx.x == 0 && full < ranks) {
    args.errors.report(kFull, args.layer, full, loads[full], args.capacity);
  }
  return stranger == ranks && full == ranks;
}

extern "C" __global__ void __launch_bounds__(32 * kWarps, 1)
    place(const __grid_constant__ Args args, const Status status) {
  extern __shared__ int next[];  // [warps, ranks], then the loads, [ranks]
  const Picks& picks = args.picks;
  int* loads = next + kWarps * picks.ranks;
  status.mark_sm();
  for (int i = threadIdx.x; i < (kWarps + 1) * picks.ranks; i += blockDim.x) next[i] = 0;
  __syncthreads();

  const bool healthy = args.handshake.acquire(status, [&](bool healthy) {
    add_sources(args, loads);
    __syncthreads();
    if (healthy && args.errors.fields != nullptr) healthy = is_sound(args, loads);
    add_pieces(args, healthy);
    return healthy;
  });

  int* my_next = next + warp_index() * picks.ranks;
  picks.count(my_next, [](i64) {});
  __syncthreads();
  for (int rank = threadIdx.x; rank < picks.ranks; rank += blockDim.x) {
    int row = __ldcg(args.scratch + picks.piece() * picks.ranks + rank);
    const i64 record = i64(picks.record_of(rank)) * gridDim.x;
#pragma unroll 8
    for (int block = picks.piece() * picks.blocks_each; block < blockIdx.x; ++block) {
      row += __ldcg(args.tallies + (record + block) * picks.width + kRows);
    }
    for (int warp = 0; warp < kWarps; ++warp) {
      const int rows = next[warp * picks.ranks + rank];
      next[warp * picks.ranks + rank] = row;
      row += rows;
    }
  }
  __syncthreads();

  const auto route = [&](int token, int number, int rank, int row) {
    const bool fits = rank == args.own || (healthy && row < args.room);
    args.routes[i64(token) * args.fanout + number] = fits ? Route{rank, row} : Route{-1, -1};
  };
  const auto pad = [&](int token, int used) {
    for (; used < args.fanout; ++used) args.routes[i64(token) * args.fanout + used] = {-1, -1};
  };
  picks.walk(my_next, [](i64) {}, route, pad);

  if (!healthy && blockIdx.x == 0 && threadIdx.x == 0) args.errors.wait_until_posted();
  args.handshake.release();
}
