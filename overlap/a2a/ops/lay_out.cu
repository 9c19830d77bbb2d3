// Places a call's rows in runs of a fixed length, from every rank's counts. See capacity.py.
//
// One block; a warp takes one chunk of one target at a time. Every rank reads the same counts, so
// all find the same fault. Rows for which there is no room get no place, so nothing is overrun
// while the failure flag makes its way to the later kernels.
#include "a2a/ops/fault.cuh"
#include "a2a/ops/gate.cuh"

struct Args {
  Gate gate;
  Alarm alarm;
  const i64* reports;  // [source * stride + piece * width], as plan.cu writes them
  int* first;          // [pieces, ranks]
  int* remote;         // [pieces, 2]
  int stride, sources, pieces, chunks, rank, ranks, experts, layer;
  int picks, chunk_picks, chunk_rows;
};

DEVICE int reported(const Args& args, int source, int piece, int column) {
  const i64* at =
      args.reports + i64(source) * args.stride + piece * (2 + args.ranks + args.experts);
  return ld_global<4>(reinterpret_cast<const char*>(at + column)).word[0];
}

// In a mirror, what goes to rank j comes back as rank j's.
DEVICE bool is_mirror(const Args& args) { return args.sources < args.ranks; }

DEVICE int count_picks(const Args& args, int first_piece, int pieces, int target) {
  const u32 experts = args.experts, local = experts / args.ranks;
  int picks = 0;
#pragma unroll 8
  for (u32 i = lane_index(); i < pieces * experts; i += 32) {
    const u32 piece = first_piece + i / experts, at = i % experts;
    const int expert = is_mirror(args) ? at : target * local + at % local;
    picks += reported(args, is_mirror(args) ? 0 : at / local, piece, 2 + args.ranks + expert);
  }
  return __reduce_add_sync(kAllLanes, picks);
}

DEVICE void place(const Args& args, int chunk, int pieces, int target, bool fits) {
  const int holder = is_mirror(args) ? args.rank : target,
            me = is_mirror(args) ? target : args.rank;
  const auto rows = [&](int from, int piece) {
    return is_mirror(args) ? reported(args, 0, piece, 2 + from)
                           : reported(args, from, piece, 2 + target);
  };
  const auto set_first = [&](int piece, int row) {
    if (lane_index() > 0) return;
    args.first[piece * args.ranks + target] = fits ? chunk * args.chunk_rows + row : -1;
  };
  int next = 0;
  for (int piece = chunk * pieces; piece < (chunk + 1) * pieces; ++piece) {
    int all = 0, below = 0;
    for (int from = lane_index(); from < args.ranks; from += 32) {
      const int count = from == holder ? 0 : rows(from, piece);
      all += count, below += from < me ? count : 0;
    }
    all = __reduce_add_sync(kAllLanes, all), below = __reduce_add_sync(kAllLanes, below);
    if (me != holder) set_first(piece, next + below);
    if (me == holder && lane_index() < 2) {
      args.remote[2 * piece + lane_index()] = fits ? next + lane_index() * all : 0;
    }
    next += all;
  }
  for (int piece = chunk * pieces; me == holder && piece < (chunk + 1) * pieces; ++piece) {
    set_first(piece, next);
    next += rows(me, piece);
  }
}

// Reports are counted source by source.
DEVICE i64 bad_id_in(const Args& args, int report) {
  const volatile i64* first = args.reports + i64(report / args.pieces) * args.stride;
  return first[report % args.pieces * (2 + args.ranks + args.experts) + 1];
}

DEVICE bool found_fault(const Args& args, int first_bad, const int* totals, const int* fullest) {
  const auto found = [&](Problem problem, int rank, i64 value, int limit) {
    args.alarm.raise(problem, args.layer, rank, min(max(value, -0x7fffffffll), 0x7fffffffll),
                     limit);
    return true;
  };
  if (first_bad < args.sources * args.pieces) {
    return found(kBadId, first_bad / args.pieces, bad_id_in(args, first_bad), args.experts);
  }
  for (int rank = 0; rank < args.ranks; ++rank) {
    if (totals[rank] > args.picks) return found(kFull, rank, totals[rank], args.picks);
    if (fullest[rank] > args.chunk_picks)
      return found(kChunkFull, rank, fullest[rank], args.chunk_picks);
  }
  return false;
}

extern "C" __global__ void __launch_bounds__(1024, 1)
    lay_out(const __grid_constant__ Args args, const Status status) {
  extern __shared__ int totals[];  // [ranks], then the same for each one's fullest chunk
  __shared__ int first_bad, first_stranger;
  int* fullest = totals + args.ranks;
  const int reports = args.sources * args.pieces, pieces = args.pieces / args.chunks;
  status.mark_sm();
  for (int i = threadIdx.x; i < 2 * args.ranks; i += blockDim.x) totals[i] = 0;
  if (threadIdx.x == 0) first_bad = reports, first_stranger = args.sources;
  const bool entered = args.gate.enter();
  // A graph's replay has no host to compare its tags.
  for (int other = threadIdx.x; other < args.gate.ranks; other += blockDim.x) {
    if (args.gate.signature_of(other, args.rank) != args.gate.signature)
      atomicMin(&first_stranger, other);
  }
  __syncthreads();
  const bool healthy = entered && first_stranger == args.sources;

  for (int i = threadIdx.x; i < reports; i += blockDim.x) {
    if (bad_id_in(args, i) != 0) atomicMin(&first_bad, i);
  }
  for (int task = warp_index(); task < args.chunks * args.ranks; task += blockDim.x / 32) {
    const int chunk = task / args.ranks, target = task % args.ranks;
    const int picks = count_picks(args, chunk * pieces, pieces, target);
    if (lane_index() == 0) atomicAdd(&totals[target], picks), atomicMax(&fullest[target], picks);
    place(args, chunk, pieces, target, healthy && picks <= args.chunk_picks);
  }
  __syncthreads();

  if (threadIdx.x > 0) return;
  if (entered && !healthy) args.alarm.raise(kOutOfStep, args.layer, args.rank, first_stranger, 0);
  if (!healthy || found_fault(args, first_bad, totals, fullest)) args.alarm.wait_until_posted();
}
