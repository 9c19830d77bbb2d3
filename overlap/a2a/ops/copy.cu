// Copies a run of rows, with their picks, into or out of a shared buffer.
//
// The handshake has shown that the source is complete or that the target is free, and raises this
// rank's signal once the copy is. After a failure the target is poisoned instead.
#include "a2a/ops/handshake.cuh"
#include "a2a/ops/mover.cuh"
#include "a2a/ops/route.cuh"
#include "a2a/ops/throttle.cuh"

// `ids` and `weights` are null where an exchange has none.
struct Rows {
  char* x;
  int* ids;
  float* weights;
};

struct Args {
  Handshake handshake;
  Throttle throttle;
  Rows source, target;
  const int* starts;  // where the run starts and where the next one does; null for all `rows`
  int rows, row_bytes, top_k, slice_bytes, paced, padding;
};

// The picks are few, but each load may cross the link, so several are kept in flight.
DEVICE void copy_words(void* to, const void* from, i64 words, i64 thread, i64 threads) {
  constexpr int kDepth = __CUDA_ARCH__ == 1000 ? 4 : 8;  // there 8 would spill registers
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
  const bool healthy = args.handshake.acquire(status);
  const i64 thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  const u32 first = args.starts ? args.starts[0] : 0,
            end = args.starts ? args.starts[1] : args.rows;
  const i64 start = i64(first) * args.row_bytes, stop = i64(end) * args.row_bytes;
  for (int part = 0; part < 2 && args.target.weights != nullptr; ++part) {
    const auto picks = [&](const Rows& rows) {
      return (part ? reinterpret_cast<int*>(rows.weights) : rows.ids) + i64(first) * args.top_k;
    };
    const i64 words = i64(end - first) * args.top_k;
    if (part == 0 && args.target.ids == nullptr) continue;
    if (healthy) copy_words(picks(args.target), picks(args.source), words, thread, threads);
    if (!healthy) poison(picks(args.target), 4 * words);
  }
  if (healthy) {
    Mover mover(args.slice_bytes, args.paced, status);
    const auto slices_before = [&](i64 at) { return u32((at - start) / args.slice_bytes); };
    args.throttle.start(slices_before(stop + args.slice_bytes - 1));
    const i64 stride = threads / 32 * args.slice_bytes;
    i64 at = start + i64(warp_index() * gridDim.x + blockIdx.x) * args.slice_bytes;
    for (; at < stop; at += stride) {
      args.throttle.admit(slices_before(at));
      mover.move(lane_index() == 0 ? args.target.x + at : nullptr, args.source.x + at,
                 min(i64(args.slice_bytes), stop - at));
    }
    mover.finish();
  } else {
    poison(args.target.x + start, stop - start);
  }
  args.handshake.release();
}
