// Decides which experts are copied where, from every rank's counts. planner.py has the rule.
//
// It is one block. Its handshake acquires the counts, and since every rank reads the same, all make
// the same table. After a failure the table has no copy.
#include "a2a/ops/handshake.cuh"

constexpr int kThreads = 256, kColumns = 3;

struct Args {
  Handshake handshake;
  const i64* counts;  // [source * source_stride + record * (kColumns + local) + column]
  int* table;         // [3, ranks, slots]
  int source_stride, ranks, local, slots;
  int turn;  // a source's first record is for the rank `source * turn`
  int least;
};

// In shared memory.
struct Loads {
  int *picks, *left;     // of each expert: all, and those that its owner still has
  int *of_ranks, *used;  // of each rank: its picks, and its slots that hold a copy
};

DEVICE int picks_of(const Args& args, int expert) {
  const int owner = expert / args.local, width = kColumns + args.local;
  int picks = 0;
#pragma unroll 8
  for (int source = 0; source < args.ranks; ++source) {
    const int record = (owner - source * args.turn + args.ranks) % args.ranks;
    picks += __ldcg(args.counts + i64(source) * args.source_stride + record * width + kColumns +
                    expert % args.local);
  }
  return picks;
}

// Run by one thread. False if no further copy pays.
DEVICE bool add_copy(const Args& args, const Loads& loads, int mean) {
  int owner = 0, holder = -1;
  for (int rank = 0; rank < args.ranks; ++rank) {
    const int load = loads.of_ranks[rank];
    if (load > loads.of_ranks[owner]) owner = rank;
    if (loads.used[rank] == args.slots) continue;
    if (holder < 0 || load < loads.of_ranks[holder]) holder = rank;
  }
  if (holder < 0) return false;
  int expert = owner * args.local;
  for (int other = expert; other < (owner + 1) * args.local; ++other) {
    if (loads.left[other] > loads.left[expert]) expert = other;
  }
  const int busy = loads.of_ranks[owner], idle = loads.of_ranks[holder];
  const int moved = min(min(loads.left[expert], busy - mean), max(args.least, mean - idle));
  if (moved < args.least || idle >= mean || idle + moved > busy - args.least) return false;

  const int entries = args.ranks * args.slots, picks = loads.picks[expert];
  const i64 before = picks - loads.left[expert];
  int* entry = args.table + holder * args.slots + loads.used[holder]++;
  entry[0] = expert;
  entry[entries] = (before << 30) / picks;
  entry[2 * entries] = ((before + moved) << 30) / picks;
  loads.left[expert] -= moved, loads.of_ranks[owner] -= moved, loads.of_ranks[holder] += moved;
  return true;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    plan(const __grid_constant__ Args args, const Status status) {
  extern __shared__ int words[];
  const int experts = args.ranks * args.local, entries = args.ranks * args.slots;
  const Loads loads = {words, words + experts, words + 2 * experts,
                       words + 2 * experts + args.ranks};
  status.mark_sm();
  const bool healthy = args.handshake.acquire(status);
  for (int i = threadIdx.x; i < 3 * entries; i += kThreads) args.table[i] = i < entries ? -1 : 0;
  for (int expert = threadIdx.x; expert < experts; expert += kThreads) {
    loads.picks[expert] = loads.left[expert] = healthy ? picks_of(args, expert) : 0;
  }
  __syncthreads();
  for (int rank = threadIdx.x; rank < args.ranks; rank += kThreads) {
    int load = 0;
    for (int own = 0; own < args.local; ++own) load += loads.picks[rank * args.local + own];
    loads.of_ranks[rank] = load, loads.used[rank] = 0;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    i64 total = 0;
    for (int rank = 0; rank < args.ranks; ++rank) total += loads.of_ranks[rank];
    const int mean = (total + args.ranks - 1) / args.ranks;
    for (int copies = 0; copies < entries && add_copy(args, loads, mean); ++copies) {
    }
  }
  args.handshake.release();
}
