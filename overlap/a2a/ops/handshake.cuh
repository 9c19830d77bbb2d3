// How a kernel takes part in an exchange between ranks. signals.py describes the protocol.
//
// No kernel waits for another rank: its stream has done that. The first block to start acquires the
// signals that the stream saw, and learns whether any rank has failed. It passes both on to the
// other blocks through this GPU's own memory, because reads of one line of host memory take turns:
// 132 blocks that each looked for themselves would need 150 microseconds.
//
// On leaving, each block fences its accesses at system scope and counts itself off. The last one
// raises this rank's signal. A block waits only for one that is already running, so the blocks need
// not be resident together.
#pragma once

#include "cuda/ptx.cuh"

// In this GPU's memory. All but the epoch are zero between kernels.
struct Progress {
  u32 started, verdict, finished;
  u32 epoch;  // how often the signal has been raised
};

// With no `progress`, a handshake does nothing.
struct Handshake {
  const u32* awaited;  // rank 0's level of the awaited signal, or null
  const u32* failed;   // rank 0's failure flag, or null
  u32* raised;         // this rank's level and epoch of the signal to raise, or null
  u32* lowered;        // this rank's level of a signal that all ranks have seen, or null
  Progress* progress;
  int ranks, stride;  // in words, from one rank's signals to the next's
  u32 level;          // what `raised` gets
  int padding;

  // False, in every block alike, if a rank has failed. The awaited signals may then have been
  // forced, with no data behind them. The first block calls `decide(healthy)`, which has the last
  // word, and the other blocks see what it has written.
  template <class Decide>
  DEVICE bool acquire(const Status& status, Decide decide) const {
    if (progress == nullptr) return true;
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(&progress->started, 1) == 0)) {
      return __syncthreads_and(threadIdx.x > 0 || await_verdict(status) == kHealthy);
    }
    u32 failure = 0;
    for (int i = threadIdx.x; i < 2 * ranks; i += blockDim.x) {
      const u32* words = i % 2 ? failed : awaited;
      if (words != nullptr) failure |= ld_acquire_sys(words + i / 2 * stride) * (i % 2);
    }
    const bool healthy = __syncthreads_and(decide(__syncthreads_or(failure) == 0));
    if (threadIdx.x == 0) st_release_gpu(&progress->verdict, healthy ? kHealthy : kFailed);
    return healthy;
  }

  DEVICE bool acquire(const Status& status) const {
    return acquire(status, [](bool healthy) { return healthy; });
  }

  // The last block calls `finish` first, and sees what all the others have written.
  template <class Finish>
  DEVICE void release(Finish finish) const {
    if (progress == nullptr) return;
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
      fence_acq_rel_sys();
      last = atomicInc(&progress->finished, gridDim.x - 1) == gridDim.x - 1;
      if (last) fence_acq_rel_sys();
    }
    if (!__syncthreads_or(last)) return;
    finish();
    __syncthreads();
    if (threadIdx.x > 0) return;
    progress->started = progress->verdict = 0;
    if (lowered != nullptr) st_relaxed_sys(lowered, 0);
    if (raised == nullptr) return;
    st_relaxed_sys(raised + 1, ++progress->epoch);
    st_release_sys(raised, level);
  }

  DEVICE void release() const {
    release([] {});
  }

  enum Verdict : u32 { kOpen, kHealthy, kFailed };

  // The clock runs on while another process has the GPU, so it must also have tried often.
  DEVICE u32 await_verdict(const Status& status) const {
    const u64 start = nanoseconds_now();
    for (int tries = 0; tries < 1 << 20 || nanoseconds_now() - start < 2'000'000'000; ++tries) {
      if (const u32 verdict = ld_acquire_gpu(&progress->verdict)) return verdict;
      __nanosleep(100);
    }
    st_relaxed_sys(status.stalled, 1);
    return kFailed;
  }
};
