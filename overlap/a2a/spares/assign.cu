// Turns logical expert ids into physical ones, by a call's table. planner.py describes both.
//
// A thread takes one pick at a time, and needs nothing of any other. A bad id becomes -1: count.cu
// has noted it.
#include "cuda/ptx.cuh"

constexpr u32 kGolden = 0x9e3779b9u;

struct Args {
  const i64* ids;    // [tokens, top_k]
  const int* table;  // [3, ranks, slots]
  i64* physical;     // [tokens, top_k]
  int tokens, top_k, ranks, local, slots;
  int first_token;  // those of the ranks below
};

DEVICE int physical_id(const Args& args, int id, u32 token) {
  const int entries = args.ranks * args.slots, ticket = (args.first_token + token) * kGolden / 4;
  int physical = id + id / args.local * args.slots;
  for (int entry = 0; entry < entries; ++entry) {
    if (args.table[entry] != id) continue;
    if (args.table[entries + entry] <= ticket && ticket < args.table[2 * entries + entry]) {
      physical = entry + (entry / args.slots + 1) * args.local;
    }
  }
  return physical;
}

extern "C" __global__ void __launch_bounds__(256)
    assign(const __grid_constant__ Args args, const Status status) {
  status.mark_sm();
  const u32 picks = args.tokens * args.top_k, threads = gridDim.x * blockDim.x;
  for (u32 pick = blockIdx.x * blockDim.x + threadIdx.x; pick < picks; pick += threads) {
    const i64 id = args.ids[pick];
    const bool real = id >= 0 && id < args.ranks * args.local;
    args.physical[pick] = real ? physical_id(args, id, pick / args.top_k) : -1;
  }
}
