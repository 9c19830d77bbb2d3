// A warp loads a slice of a row once and stores it in up to 32 places, one for each lane.
//
// A paced mover waits for each store to arrive before it starts the next, so that the bytes in
// flight are the number of warps times the slice. Requests that queue on a slow link back up into
// the memory system and slow the GEMMs on every other SM.
#pragma once

#if BULK

#include "cuda/ptx_hopper.cuh"

// Through shared memory, by bulk copies. Each warp has a buffer and a barrier of its own.
class Mover {
 public:
  DEVICE Mover(int slice_bytes, bool paced, const Status& status) : paced_(paced), status_(status) {
    extern __shared__ __align__(128) char buffers[];
    __shared__ u64 barriers[32];
    buffer_ = shared_address(buffers) + warp_index() * slice_bytes;
    slice_arrived_ = shared_address(&barriers[warp_index()]);
    if (lane_index() == 0) mbarrier_init(slice_arrived_, 1);
    // Orders the barrier's set-up, and the handshake's acquire, before the bulk loads.
    fence_proxy_async();
    __syncwarp();
  }

  DEVICE void move(char* to, const char* from, int bytes) {
    if (lane_index() == 0) {
      mbarrier_arrive_expect(slice_arrived_, bytes);
      bulk_load(buffer_, from, bytes, slice_arrived_);
    }
    mbarrier_wait_acquire_cta(slice_arrived_, parity_, status_);
    parity_ ^= 1;
    for (u32 left = __ballot_sync(kAllLanes, to != nullptr); left != 0; left &= left - 1) {
      char* place = from_lane(to, __ffs(left) - 1);
      if (lane_index() == 0) {
        bulk_store(place, buffer_, bytes);
        if (paced_) bulk_wait_written();
      }
    }
    bulk_wait_read();
    __syncwarp();
  }

  // The stores have arrived, and the handshake's release covers them.
  DEVICE void finish() {
    bulk_wait_written();
    fence_proxy_async();
  }

 private:
  u32 buffer_, slice_arrived_, parity_ = 0;
  const bool paced_;
  const Status& status_;
};

#else

#include "cuda/ptx.cuh"

// Through registers. A slice is at most kUnits units a lane.
class Mover {
 public:
  DEVICE Mover(int, bool paced, const Status&) : paced_(paced) {}

  DEVICE void move(char* to, const char* from, int bytes) {
    const int mine = lane_index() * UNIT;
    Unit<UNIT> units[kUnits] = {};
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      if (mine + i * kStride < bytes) units[i] = ld_global<UNIT>(from + mine + i * kStride);
    }
    for (u32 left = __ballot_sync(kAllLanes, to != nullptr); left != 0; left &= left - 1) {
      char* place = from_lane(to, __ffs(left) - 1) + mine;
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        if (mine + i * kStride < bytes) st_global(place + i * kStride, units[i]);
      }
      if (paced_) fence_acq_rel_sys();
    }
  }

  DEVICE void finish() {}

 private:
  static constexpr int kUnits = 7, kStride = 32 * UNIT;
  const bool paced_;
};

#endif
