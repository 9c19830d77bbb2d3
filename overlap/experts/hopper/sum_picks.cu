// Adds up each row's picks, in their order and in fp32. A warp takes one row at a time.
//
// In a backward pass it also finishes the routing weights' gradients, which the GEMM has left as
// one partial dot product for each 128 columns.
#include "cuda/rows.cuh"

struct Args {
  const char* results;  // [picks, row_bytes]
  const int* place_of;  // [rows, top_k]
  char* out;            // [rows, row_bytes]
  const float* dots;    // [picks, parts], or null
  float* grad_weights;  // [rows, top_k]
  int rows, top_k, row_bytes, parts;
};

DEVICE int place_of(const Args& args, int row) {
  if (row >= args.rows || lane_index() >= args.top_k) return -1;
  return args.place_of[i64(row) * args.top_k + lane_index()];
}

extern "C" __global__ void __launch_bounds__(kSumThreads, 1)
    sum_picks(const __grid_constant__ Args args, const Status status) {
  status.mark_sm();
  const int warps = gridDim.x * (blockDim.x / 32);
  int row = warp_index() * gridDim.x + blockIdx.x;
  for (int next = place_of(args, row); row < args.rows; row += warps) {
    const int pick = next;
    next = place_of(args, row + warps);
    if (args.dots != nullptr && lane_index() < args.top_k) {
      float dot = 0;
      for (int part = 0; pick >= 0 && part < args.parts; ++part) {
        dot += args.dots[i64(pick) * args.parts + part];
      }
      args.grad_weights[i64(row) * args.top_k + lane_index()] = dot;
    }
    sum_rows<ELEMENT, 16>(args.out + i64(row) * args.row_bytes,
                          pick < 0 ? nullptr : args.results + i64(pick) * args.row_bytes,
                          args.row_bytes);
  }
}
