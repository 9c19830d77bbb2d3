// Adds up each row's picks, in their order and in fp32. A warp takes one row at a time, or where
// there are only a few, a piece of one.
//
// In a backward pass it also finishes the routing weights' gradients, which the GEMM has left as
// one partial dot product for each 128 columns.
#include "cuda/rows.cuh"
#include "experts/chunk.cuh"

struct Args {
  Chunk chunk;
  const char* results;    // [the chunk's picks, row_bytes]
  const int* place_of;    // [tokens + rows, top_k]
  const int* first_pick;  // the chunk's. Only `dots` needs it
  const float* dots;      // [picks, parts], or null
  Split<char> out;
  Split<float> grad_weights;
  int top_k, row_bytes, parts, piece_bytes;
};

DEVICE int place_of(const Args& args, const ChunkRows& rows, int index) {
  if (index >= rows.count || lane_index() >= args.top_k) return -1;
  return args.place_of[i64(rows.row(index)) * args.top_k + lane_index()];
}

extern "C" __global__ void __launch_bounds__(kSumThreads, 1)
    sum_picks(const __grid_constant__ Args args, const Status status) {
  status.mark_sm();
  const ChunkRows rows(args.chunk);
  const int warps = gridDim.x * (blockDim.x / 32), tokens = args.chunk.tokens;
  const u32 pieces = ceil_div(args.row_bytes, args.piece_bytes);
  u32 index = warp_index() * gridDim.x + blockIdx.x;
  for (int next = place_of(args, rows, index / pieces); index < rows.count * pieces;
       index += warps) {
    const int pick = next, row = rows.row(index / pieces), at = index % pieces * args.piece_bytes;
    next = place_of(args, rows, (index + warps) / pieces);
    if (args.dots != nullptr && lane_index() < args.top_k) {
      const float* parts = args.dots + i64(*args.first_pick + pick) * args.parts;
      float dot = 0;
      for (int part = 0; pick >= 0 && part < args.parts; ++part) dot += parts[part];
      args.grad_weights.at(row, tokens, args.top_k)[lane_index()] = dot;
    }
    sum_rows<ELEMENT, 16>(args.out.at(row, tokens, args.row_bytes) + at,
                          pick < 0 ? nullptr : args.results + i64(pick) * args.row_bytes + at,
                          min(args.piece_bytes, args.row_bytes - at));
  }
}
