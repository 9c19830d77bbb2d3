// Sorts a chunk's picks by expert, keeping their order: a counting sort in two launches.
//
// Each warp takes a run of the picks. The first launch leaves each block's counts in `tallies`.
// In the second, each block adds up those of the blocks before it and places its own picks. So no
// block waits for another, and the result does not depend on timing.
#include "cuda/ptx.cuh"

constexpr int kWarps = 16;

struct Args {
  const int* ids;        // [rows, top_k]; anything but an expert's id is no pick
  const float* weights;  // [rows, top_k]
  int* tallies;          // [blocks, experts]
  int* offsets;          // [experts + 1]: each expert's first pick, counted over the whole call
  int* row_of;           // [picks]: its row, counted over the whole call
  float* weight_of;      // [picks]
  int* place_of;         // [rows, top_k]: its pick, counted in this chunk, or -1
  int entries, top_k, experts, first_row, first_pick, picks, placing;
};

// Counts a warp's picks into `next`, which is where each expert's next pick goes.
template <bool Place>
DEVICE void walk(const Args& args, int* next) {
  const int run = ceil_div(args.entries, gridDim.x * kWarps * 32) * 32;
  const int begin = (blockIdx.x * kWarps + warp_index()) * run;
  for (int first = begin; first < min(begin + run, args.entries); first += 32) {
    const int entry = first + lane_index();
    const int id = entry < args.entries ? args.ids[entry] : -1;
    const bool real = id >= 0 && id < args.experts;
    const u32 same = __match_any_sync(kAllLanes, id);
    const int pick = real ? next[id] + __popc(same & lanes_below()) : -1;
    __syncwarp();
    if (real && same >> lane_index() == 1) next[id] = pick + 1;
    __syncwarp();
    if (!Place || entry >= args.entries) continue;
    const bool fits = real && pick < args.picks;
    args.place_of[entry] = fits ? pick : -1;
    if (!fits) continue;
    args.row_of[pick] = args.first_row + entry / args.top_k;
    args.weight_of[pick] = args.weights[entry];
  }
}

// One warp turns counts into the sums of those before, with the total at the end.
DEVICE void scan(int* values, int count) {
  int carry = 0;
  for (int first = 0; first <= count; first += 32) {
    const int i = first + lane_index(), mine = i < count ? values[i] : 0;
    int sum = mine;
    for (int step = 1; step < 32; step *= 2) {
      const int below = __shfl_up_sync(kAllLanes, sum, step);
      if (lane_index() >= step) sum += below;
    }
    if (i <= count) values[i] = carry + sum - mine;
    carry += __shfl_sync(kAllLanes, sum, 31);
  }
}

extern "C" __global__ void __launch_bounds__(32 * kWarps, 1)
    sort(const __grid_constant__ Args args, const Status status) {
  extern __shared__ int next[];  // [warps, experts], then the two below
  const int experts = args.experts;
  int* earlier = next + kWarps * experts;  // [experts]: picks in the blocks before this one
  int* starts = earlier + experts;         // [experts + 1]
  status.mark_sm();
  for (int i = threadIdx.x; i < (kWarps + 2) * experts; i += blockDim.x) next[i] = 0;
  __syncthreads();
  walk<false>(args, next + warp_index() * experts);

  if (args.placing) {
#pragma unroll 8
    for (int i = threadIdx.x; i < gridDim.x * experts; i += blockDim.x) {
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
    args.offsets[e] = args.first_pick + min(starts[e], args.picks);
  }
  __syncthreads();
  walk<true>(args, next + warp_index() * experts);
}
