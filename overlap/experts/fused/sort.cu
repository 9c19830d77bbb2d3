// Sorts a chunk's picks by expert, keeping their order: a counting sort in two launches.
//
// Each warp takes a run of the picks. The first launch leaves each block's counts in `tallies`.
// In the second, each block adds up those of the blocks before it and places its own picks. So no
// block waits for another, and the result does not depend on timing. A single block needs only the
// second launch. A chunk's picks follow those of the chunk before it.
#include "experts/chunk.cuh"

constexpr int kWarps = 16;

struct Args {
  Routing routing;
  int* tallies;            // [blocks, experts]
  int* offsets;            // [chunks, experts + 1]: each expert's first pick
  u32* next_work;          // the GEMMs' counter, which starts at zero
  int* row_of;             // [picks]
  float* weight_of;        // [picks]
  int* place_of;           // [tokens + rows, top_k]: its pick, counted in its chunk, or -1
  int picks, chunk_picks;  // the room for them
  int number, placing;
};

// Counts a warp's picks into `next`, which is where each expert's next pick goes.
template <bool Place>
DEVICE void walk(const Args& args, const ChunkRows& rows, int* next, int first_pick, int room) {
  const int top_k = args.routing.top_k, entries = rows.count * top_k;
  const int run = ceil_div(entries, gridDim.x * kWarps * 32) * 32;
  const int begin = (blockIdx.x * kWarps + warp_index()) * run;
  for (int first = begin; first < min(begin + run, entries); first += 32) {
    const u32 entry = first + lane_index();
    const int row = rows.row(entry / top_k), column = entry % top_k;
    const int id = entry < entries ? args.routing.id_at(row, column) : -1;
    const u32 same = __match_any_sync(kAllLanes, id);
    const int pick = id >= 0 ? next[id] + __popc(same & lanes_below()) : -1;
    __syncwarp();
    if (id >= 0 && same >> lane_index() == 1) next[id] = pick + 1;
    __syncwarp();
    if (!Place || entry >= entries) continue;
    const bool fits = id >= 0 && pick < room;
    args.place_of[i64(row) * top_k + column] = fits ? pick : -1;
    if (!fits) continue;
    args.row_of[first_pick + pick] = row;
    args.weight_of[first_pick + pick] = args.routing.weight_at(row, column);
  }
}

extern "C" __global__ void __launch_bounds__(32 * kWarps, 1)
    sort(const __grid_constant__ Args args, const Status status) {
  extern __shared__ int next[];  // [warps, experts], then the two below
  const int experts = args.routing.experts;
  int* earlier = next + kWarps * experts;  // [experts]: picks in the blocks before this one
  int* starts = earlier + experts;         // [experts + 1]
  status.mark_sm();
  for (int i = threadIdx.x; i < (kWarps + 2) * experts; i += blockDim.x) next[i] = 0;
  __syncthreads();
  const ChunkRows rows(args.routing.chunk);
  int* offsets = args.offsets + args.number * (experts + 1);
  const int first_pick = args.number > 0 ? offsets[-1] : 0;
  const int room = min(args.picks - first_pick, args.chunk_picks);
  walk<false>(args, rows, next + warp_index() * experts, first_pick, room);

  if (args.placing) {
    __syncthreads();
    for (int i = threadIdx.x; gridDim.x == 1 && i < kWarps * experts; i += blockDim.x) {
      atomicAdd(&starts[i % experts], next[i]);
    }
#pragma unroll 8
    for (int i = threadIdx.x; gridDim.x > 1 && i < gridDim.x * experts; i += blockDim.x) {
      const int tally = args.tallies[i];
      atomicAdd(&starts[i % experts], tally);
      if (i / experts < blockIdx.x) atomicAdd(&earlier[i % experts], tally);
    }
    __syncthreads();
    if (warp_index() == 0) scan(starts, experts);
  }
  __syncthreads();

  for (int e = threadIdx.x; e < experts; e += blockDim.x) {
    int pick = starts[e] + earlier[e];
    for (int warp = 0; warp < kWarps; ++warp) {
      const int count = next[warp * experts + e];
      next[warp * experts + e] = pick;
      pick += count;
    }
    if (!args.placing) args.tallies[blockIdx.x * experts + e] = pick;
  }
  if (!args.placing) return;
  for (int e = threadIdx.x; e <= experts && blockIdx.x == 0; e += blockDim.x) {
    offsets[e] = first_pick + min(starts[e], room);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) *args.next_work = 0;
  __syncthreads();
  walk<true>(args, rows, next + warp_index() * experts, first_pick, room);
}
