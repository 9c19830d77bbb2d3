// How a kernel takes part in an exchange between ranks.
//
// No kernel that moves rows waits for a peer: its stream has done that. On entry a block acquires
// the flags that the stream saw, and learns whether any rank has failed. On leaving, each block
// fences its accesses at system scope and counts itself off in this GPU's own memory. The last
// one releases the rank's flag. Blocks never wait for each other, so they need not be resident
// together.
#pragma once

#include "cuda/ptx.cuh"

// Words from one rank's flag to the next: each has a cache line to itself.
constexpr int kFlagStride = 16;

// With no ranks and no flag to raise, a gate does nothing.
struct Gate {
  const u32* awaited;  // a flag for each rank, or null
  const u32* failed;   // a flag for each rank
  u32* raised;         // this rank's flag, or null
  u32* blocks_done;    // zero between kernels
  u32 round;           // the value that `raised` gets
  int ranks;
  int relative;   // it gets one more than it has instead, as a graph's replay needs
  u32 signature;  // if relative: of the call, left beside the flag for the other ranks to compare

  // False if a rank has failed. The awaited flags may then have been forced, with no data behind.
  DEVICE bool enter() const {
    u32 failure = 0;
    for (int i = threadIdx.x; i < 2 * ranks; i += blockDim.x) {
      const u32* flags = i % 2 ? failed : awaited;
      if (flags != nullptr) failure |= ld_acquire_sys(flags + i / 2 * kFlagStride) * (i % 2);
    }
    return __syncthreads_or(failure) == 0;
  }

  DEVICE void leave() const {
    if (raised == nullptr) return;
    __syncthreads();
    if (threadIdx.x != 0) return;
    fence_acq_rel_sys();
    if (atomicInc(blocks_done, gridDim.x - 1) != gridDim.x - 1) return;
    fence_acq_rel_sys();
    const u32 next = relative ? ld_acquire_sys(raised) + 1 : round;
    if (relative) raised[1 + next % 2] = signature;
    st_release_sys(raised, next);
  }

  // What `other` has left with the round of `awaited` that `rank` has raised last.
  DEVICE u32 signature_of(int other, int rank) const {
    const u32 round = ld_acquire_sys(awaited + rank * kFlagStride);
    return ld_acquire_sys(awaited + other * kFlagStride + 1 + round % 2);
  }
};

// Rows with their picks. `ids` and `weights` are null where an exchange has none.
struct Rows {
  char* x;
  int* ids;
  float* weights;
};

// Where one of a token's rows goes. A token's routes are sorted by rank and padded with -1.
struct alignas(8) Route {
  int rank;
  int slot;  // among the rows that this piece sends to that rank
};

// All ones: NaN in every float format, and "no pick" as an id. Threads stride by `threads`.
DEVICE void poison(void* to, i64 bytes, i64 thread, i64 threads) {
  if (to == nullptr) return;
  for (i64 i = thread; i < bytes / 2; i += threads) static_cast<u16*>(to)[i] = 0xffff;
}
