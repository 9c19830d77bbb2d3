// A grouped GEMM over the experts: one of the products in problem.cuh.
//
// It is persistent, in clusters of two blocks. In each block, warpgroup 0 finds work and loads it,
// and warpgroups 1 and 2 each multiply 64 rows of a tile of 128 x TILE_N.
//
//   tile_posted   block 0's scheduler has written this block's next tile
//   tile_taken    every reader in both blocks has copied it, so the next can be posted
//   stage_loaded  the TMA's bytes and the gatherers' copies have landed
//   stage_used    the tensor cores of both blocks have read the stage. Both, because a block's
//                 TMA also writes into the other's stage
//
// No proxy fence lies between the gatherers' cp.async and wgmma, though PTX's memory model asks for
// one. CUTLASS's sm90 cp.async main loop has none either, and one costs the experts about 2%.
//
// Blocks wait only within their cluster, which the hardware makes resident together. Each tile is
// summed by one block in a fixed order, so the result does not depend on who draws it.
#include "experts/hopper/loaders.cuh"
#include "experts/hopper/warpgroup.cuh"

constexpr int kThreads = 384, kMultiplyingWarps = 8;
// Of the 168 that each thread starts with. The multiplying warps share what the loaders give up.
constexpr int kLoaderRegisters = !kFp8 ? 72 : kGathers ? 56 : 40;
constexpr int kTileReaders = kMultiplyingWarps + (kGathers ? kGatherThreads / 32 : 1);

DEVICE void multiply(const Args& args, Shared shared, const Status& status, int warp) {
  __builtin_assume(warp >= 0 && warp < kMultiplyingWarps);
  WarpgroupOf<kProduct>::Type warpgroup(shared.panel(warp / 4), warp);
  Feed feed = {shared, status, warp};
  TileReader tiles;
  for (Tile tile; tiles.next(tile, shared, status);) {
    if (tile.rows <= warp / 4 * kBox) {
      // An expert's last tile may have no row for this warpgroup. The other then runs faster.
#pragma unroll 1
      for (int step = 0; step < tile.steps; ++step, feed.advance()) {
        feed.wait();
        __syncwarp();
        release(shared, feed.ring.stage);
      }
    } else {
      warpgroup.multiply(args, tile, feed);
    }
  }
  warpgroup.end(args);
}

extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(kThreads, 1)
    gemm(const __grid_constant__ Args args, const __grid_constant__ Status status) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared = {shared_address(memory)};
  const int warp = warp_index();
  status.mark_sm();
  if (threadIdx.x == 0) {
    mbarrier_init(shared.tile_posted(), 1);
    mbarrier_init(shared.tile_taken(), 2 * kTileReaders);
    for (int stage = 0; stage < kStages; ++stage) {
      mbarrier_init(shared.stage_loaded(stage), kGathers ? kGatherThreads + kBoxesOfB : 1);
      mbarrier_init(shared.stage_used(stage), kReleasesOfWarp * kMultiplyingWarps);
    }
    fence_mbarrier_init_cluster();
  }
  cluster_sync();

  if (warp < 4) {
    shrink_registers<kLoaderRegisters>();
    load(args, shared, status, warp);
    // Neither block may end while the other can still reach into its shared memory.
    cluster_sync();
  } else {
    grow_registers<(3 * 168 - kLoaderRegisters) / 2>();
    multiply(args, shared, status, warp - 4);
    cluster_sync();
  }
}
