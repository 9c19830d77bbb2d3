// A handshake and nothing else, for where no kernel of the exchange is at hand: before and after
// the experts, which read and write the shared buffers themselves.
//
// After a failure it empties some pieces, so that the experts never sort ids that have not come.
#include "a2a/ops/handshake.cuh"

struct Args {
  Handshake handshake;
  int* starts;  // null, or where each of some pieces starts, and then where the last one ends
  int pieces, padding;
};

extern "C" __global__ void __launch_bounds__(32, 1)
    signal(const __grid_constant__ Args args, const Status status) {
  status.mark_sm();
  const bool healthy = args.handshake.acquire(status);
  if (!healthy && args.starts != nullptr) {
    for (int i = threadIdx.x; i < args.pieces; i += 32) args.starts[i + 1] = args.starts[0];
  }
  args.handshake.release();
}
