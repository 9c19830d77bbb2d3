// Pushes one tensor of this rank's experts into the spare slots that hold their copies.
//
// A warp takes one slice at a time, loads it once and stores it once for each copy. The handshake
// has shown that the slots are free, and fences the stores for the kernel that raises the signal
// after the last tensor. After a failure nothing is sent.
#include "a2a/ops/handshake.cuh"
#include "a2a/ops/mover.cuh"
#include "a2a/spares/copies.cuh"

struct Args {
  Handshake handshake;
  Copies copies;
  int slice_bytes, paced;
};

extern "C" __global__ void __launch_bounds__(1024, 1)
    lend(const __grid_constant__ Args args, const __grid_constant__ Status status) {
  status.mark_sm();
  if (args.handshake.acquire(status)) {
    Mover mover(args.slice_bytes, args.paced, status);
    const u32 first = (warp_index() * gridDim.x + blockIdx.x) * args.slice_bytes;
    const u32 stride = gridDim.x * (blockDim.x / 32) * args.slice_bytes;
    const i64 bytes = args.copies.bytes;
    args.copies.for_each_lent([&](const char* own, char* copy) {
      for (i64 at = first; at < bytes; at += stride) {
        mover.move(copy ? copy + at : nullptr, own + at, min(i64(args.slice_bytes), bytes - at));
      }
    });
    mover.finish();
  }
  args.handshake.release();
}
