// Copies a run of rows, with their picks, into or out of a shared buffer.
//
// The gate has shown that the source is complete or that the target is free, and releases this
// rank's flag once the copy is. After a failure the target is poisoned instead.
#include "a2a/ops/gate.cuh"
#include "a2a/ops/mover.cuh"

struct Args {
  Gate gate;
  Rows from, to;
  i64 bytes, picks;
  int slice_bytes, paced;
};

// The picks are few, but each load may cross the link, so several are kept in flight.
DEVICE void copy_words(void* to, const void* from, i64 words, i64 thread, i64 threads) {
  if (to == nullptr) return;
  constexpr int kDepth = 8;
  for (i64 first = thread; first < words; first += kDepth * threads) {
    Unit<4> units[kDepth] = {};
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const i64 word = first + d * threads;
      if (word < words) units[d] = ld_global<4>(static_cast<const char*>(from) + 4 * word);
    }
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const i64 word = first + d * threads;
      if (word < words) st_global(static_cast<char*>(to) + 4 * word, units[d]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(1024, 1)
    copy(const __grid_constant__ Args args, const __grid_constant__ Status status) {
  status.mark_sm();
  const i64 thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  if (args.gate.enter()) {
    Mover mover(args.slice_bytes, args.paced, status);
    const i64 stride = threads / 32 * args.slice_bytes;
    i64 at = i64(warp_index() * gridDim.x + blockIdx.x) * args.slice_bytes;
    for (; at < args.bytes; at += stride) {
      mover.move(lane_index() == 0 ? args.to.x + at : nullptr, args.from.x + at,
                 min(i64(args.slice_bytes), args.bytes - at));
    }
    copy_words(args.to.ids, args.from.ids, args.picks, thread, threads);
    copy_words(args.to.weights, args.from.weights, args.picks, thread, threads);
    mover.finish();
  } else {
    poison(args.to.x, args.bytes, thread, threads);
    poison(args.to.ids, 4 * args.picks, thread, threads);
    poison(args.to.weights, 4 * args.picks, thread, threads);
  }
  args.gate.leave();
}
