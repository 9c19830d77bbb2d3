// Finds each token's distinct ranks and its slot at each, and counts rows and picks.
//
// A block plans one piece of the tokens, and each of its warps a run of that piece. Slots are
// prefix sums in token order: the warps count, the block adds up, the warps count again and write.
// The gate publishes the reports, which may lie in memory that other ranks read.
#include "a2a/ops/gate.cuh"

constexpr int kWarps = 32;
constexpr int kMaxPieces = 64;

struct Args {
  Gate gate;
  const i64* ids;  // [tokens, top_k]
  Route* routes;   // [tokens, fanout]
  i64* reports;    // [pieces, tokens | a bad id or 0 | rows for each rank | picks of each expert]
  int top_k, fanout, ranks, experts;
  int bounds[kMaxPieces + 2];  // a piece's first token
};

// The ranks from `base` to `base` + 31 that a token goes to, as bits.
template <bool Count>
DEVICE u32 rank_bits(const Args& args, int token, int base, int* picks, i64* bad_id) {
  const u32 experts_per_rank = args.experts / args.ranks;
  u32 bits = 0;
#pragma unroll 8
  for (int pick = 0; pick < args.top_k; ++pick) {
    const i64 id = args.ids[i64(token) * args.top_k + pick];
    if (id < 0 || id >= args.experts) {
      if (Count && id != -1) atomicExch(reinterpret_cast<u64*>(bad_id), id);
      continue;
    }
    const u32 bit = u32(id) / experts_per_rank - base;
    if (bit >= 32) continue;
    bits |= 1u << bit;
    if (Count) atomicAdd(&picks[id], 1);
  }
  return bits;
}

// Walks a warp's tokens. `slots` holds the next free slot at each rank.
template <bool Count>
DEVICE void walk(const Args& args, int begin, int end, int* slots, int* picks, i64* bad_id) {
  for (int first = begin; first < end; first += 32) {
    const int token = first + lane_index();
    Route* route = args.routes + i64(token) * args.fanout;
    int used = 0;
    for (int base = 0; base < args.ranks; base += 32) {
      const u32 bits = token < end ? rank_bits<Count>(args, token, base, picks, bad_id) : 0;
      const bool keeps_rank = base + lane_index() < args.ranks;
      int slot = keeps_rank ? slots[base + lane_index()] : 0;
      for (int bit = 0; bit < min(32, args.ranks - base); ++bit) {
        const u32 senders = __ballot_sync(kAllLanes, bits >> bit & 1);
        const int mine = __shfl_sync(kAllLanes, slot, bit) + __popc(senders & lanes_below());
        if (!Count && (bits >> bit & 1)) route[used++] = {base + bit, mine};
        if (lane_index() == bit) slot += __popc(senders);
      }
      if (keeps_rank) slots[base + lane_index()] = slot;
    }
    while (!Count && token < end && used < args.fanout) route[used++] = {-1, -1};
  }
}

extern "C" __global__ void __launch_bounds__(32 * kWarps, 1)
    plan(const __grid_constant__ Args args, const Status status) {
  extern __shared__ int picks[];  // [experts], then the slots, [warps, ranks]
  __shared__ i64 bad_id;
  int* slots = picks + args.experts;
  status.mark_sm();
  for (int i = threadIdx.x; i < args.experts + kWarps * args.ranks; i += blockDim.x) picks[i] = 0;
  if (threadIdx.x == 0) bad_id = 0;
  __syncthreads();

  const int first = args.bounds[blockIdx.x], last = args.bounds[blockIdx.x + 1];
  const int run = ceil_div(last - first, 32 * kWarps) * 32;
  const int begin = first + warp_index() * run, end = min(begin + run, last);
  int* my_slots = slots + warp_index() * args.ranks;
  walk<true>(args, begin, end, my_slots, picks, &bad_id);
  __syncthreads();

  i64* report = args.reports + i64(blockIdx.x) * (2 + args.ranks + args.experts);
  if (threadIdx.x < 2) report[threadIdx.x] = threadIdx.x == 0 ? last - first : bad_id;
  for (int rank = threadIdx.x; rank < args.ranks; rank += blockDim.x) {
    int total = 0;
    for (int warp = 0; warp < kWarps; ++warp) {
      const int rows = slots[warp * args.ranks + rank];
      slots[warp * args.ranks + rank] = total;
      total += rows;
    }
    report[2 + rank] = total;
  }
  for (int e = threadIdx.x; e < args.experts; e += blockDim.x)
    report[2 + args.ranks + e] = picks[e];
  __syncthreads();

  walk<false>(args, begin, end, my_slots, picks, &bad_id);
  args.gate.leave();
}
