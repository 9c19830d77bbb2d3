// What biases add to a backward pass. Their forward pass is in the GEMMs' epilogues.
//
//   Dots   adds grad . down_bias to each pick's weight gradient, after GateGrad has written that
//   Sums   a bias's gradient: the sum of each expert's rows, over all chunks
//
// One warp makes a whole dot product, and one block a whole sum, so both have a fixed order.
#include "experts/chunk.cuh"
#include "experts/fused/activation.cuh"
#include "experts/fused/bank.cuh"

enum class Job { Dots, Sums };

constexpr int kWarps = 32;
// A block of Sums takes this many columns at a time, eight for each lane.
constexpr int kColumns = 64, kLanes = kColumns / 8;

struct Args {
  Split<const char> rows;
  const int* row_of;       // null if `rows.own` has a row for each pick
  const float* weight_of;  // by which Sums multiplies each row, or null
  const int* offsets;      // [chunks, experts + 1]
  const char* bias;        // [experts, width]
  float* dots;             // [picks, parts]
  char* out;               // [experts, width]
  int tokens, width, experts, chunks, parts;
  float scale;
};

DEVICE const char* row_at(const Args& args, int pick) {
  if (args.row_of == nullptr) return row_address(args.rows.own, pick, 2 * args.width);
  return args.rows.at(args.row_of[pick], args.tokens, 2 * args.width);
}

DEVICE void add_dots(const Args& args) {
  const int end = args.offsets[args.experts], warps = gridDim.x * kWarps;
  int pick = args.offsets[0] + blockIdx.x * kWarps + warp_index();
  for (int expert = 0; pick < end; pick += warps) {
    while (args.offsets[expert + 1] <= pick) ++expert;
    const char *row = row_at(args, pick), *bias = row_address(args.bias, expert, 2 * args.width);
    float dot = 0;
#pragma unroll 4
    for (int at = 16 * lane_index(); at < 2 * args.width; at += 16 * 32) {
      const Eight left = ld_global<16>(row + at), right = ld_global<16>(bias + at);
#pragma unroll
      for (int i = 0; i < 8; ++i) dot += left.value[i] * right.value[i];
    }
    dot = sum_of_16_lanes(dot + __shfl_xor_sync(kAllLanes, dot, 16));
    if (lane_index() == 0) args.dots[i64(pick) * args.parts] += dot;
  }
}

// This thread's share of an expert's picks, in eight columns.
DEVICE Eight sum_of_picks(const Args& args, int expert, int column) {
  Eight sum = {};
  for (int chunk = 0; chunk < args.chunks && column < args.width; ++chunk) {
    const int* offsets = args.offsets + chunk * (args.experts + BESIDE + 1) + expert;
    const int end = offsets[1];
#pragma unroll 4
    for (int pick = offsets[0] + threadIdx.x / kLanes; pick < end; pick += 32 * kWarps / kLanes) {
      const float weight = args.weight_of == nullptr ? 1 : args.weight_of[pick];
      const Eight row = ld_global<16>(row_at(args, pick) + 2 * column);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum.value[i] += row.value[i] * weight;
    }
  }
  return sum;
}

DEVICE void write_sums(const Args& args) {
  __shared__ float of_warps[kWarps][kColumns];
  const int tiles = ceil_div(args.width, kColumns), lane = lane_index(), warp = warp_index();
  for (int item = blockIdx.x; item < args.experts * tiles; item += gridDim.x) {
    const int expert = item / tiles, first = item % tiles * kColumns;
    const Eight sum = sum_of_picks(args, expert, first + lane % kLanes * 8);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float value = sum.value[i];
#pragma unroll
      for (int step = kLanes; step < 32; step *= 2) {
        value += __shfl_xor_sync(kAllLanes, value, step);
      }
      if (lane < kLanes) of_warps[warp][lane * 8 + i] = value;
    }
    __syncthreads();
    if (const int column = first + 2 * lane; warp == 0 && column < args.width) {
      float pair[2] = {};
      for (const auto& columns : of_warps) {
        pair[0] += columns[2 * lane], pair[1] += columns[2 * lane + 1];
      }
      pair[0] *= args.scale, pair[1] *= args.scale;
      st_global(args.out + (expert * args.width + column) * 2, Unit<4>{Element::pack(pair)});
    }
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(32 * kWarps, 1)
    biases(const __grid_constant__ Args args, const Status status) {
  status.mark_sm();
  Job::JOB == Job::Dots ? add_dots(args) : write_sums(args);
}
