// Pulls the copies' gradients of one tensor, and adds them to the owner's, in rank order and fp32.
//
// A warp takes one slice at a time. The handshake has acquired every rank's gradients. The owner's
// lie in the output already, and a lane reads each of their units before it writes it. After a
// failure the output is poisoned.
#include "a2a/ops/handshake.cuh"
#include "a2a/ops/route.cuh"
#include "a2a/spares/copies.cuh"
#include "cuda/rows.cuh"

struct Args {
  Handshake handshake;
  Copies copies;
  int slice_bytes, padding;
};

extern "C" __global__ void __launch_bounds__(kSumThreads, 1)
    collect(const __grid_constant__ Args args, const Status status) {
  status.mark_sm();
  const Copies& copies = args.copies;
  if (args.handshake.acquire(status)) {
    const u32 first = (warp_index() * gridDim.x + blockIdx.x) * args.slice_bytes;
    const u32 stride = gridDim.x * (blockDim.x / 32) * args.slice_bytes;
    copies.for_each_lent([&](char* own, const char* copy) {
      const char* part = lane_index() == copies.rank ? own : copy;
      for (i64 at = first; at < copies.bytes; at += stride) {
        sum_rows<ELEMENT, UNIT>(own + at, part ? part + at : nullptr,
                                min(i64(args.slice_bytes), copies.bytes - at));
      }
    });
  } else {
    poison(copies.own, copies.local * copies.bytes);
  }
  args.handshake.release();
}
