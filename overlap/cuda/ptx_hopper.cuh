// The inline PTX that needs sm_90a. Shared memory is named by its 32-bit address.
#pragma once

#include "cuda/ptx.cuh"

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Clusters

DEVICE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of another block of the cluster.
DEVICE u32 in_block(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Stores 16 bytes in another block, and counts them off on its barrier. It needs no fence.
DEVICE void st_async_cluster(u32 to, int a, int b, int c, int d, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(to),
      "r"(a), "r"(b), "r"(c), "r"(d), "r"(barrier)
      : "memory");
}

// True in one lane of the warp.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

// Barriers

DEVICE void mbarrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void fence_mbarrier_init_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void mbarrier_arrive_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// `barrier` comes from in_block. Says "I am done reading"; publishes no writes to that block.
DEVICE void mbarrier_arrive_remote(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void mbarrier_arrive_expect_remote(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
               "r"(bytes)
               : "memory");
}

// Waits until the barrier's phase of this parity is over. These barriers wait for this GPU's own
// work only, so two seconds mean a fault: the thread then sets the sticky flag and ends. It must
// also have tried often, because the clock runs on while another process has the GPU.
#define MBARRIER_WAIT(order)                                               \
  asm volatile(                                                            \
      "{ .reg .pred over, patient; .reg .u32 start, waited, tries;"        \
      "  mbarrier.try_wait.parity." order                                  \
      ".shared::cta.b64 over, [%0], %1;"                                   \
      "  @over bra DONE;"                                                  \
      "  mov.u32 start, %%globaltimer_lo; mov.u32 tries, 0;"               \
      "AGAIN:"                                                             \
      "  mbarrier.try_wait.parity." order                                  \
      ".shared::cta.b64 over, [%0], %1;"                                   \
      "  @over bra DONE;"                                                  \
      "  add.u32 tries, tries, 1; setp.lt.u32 patient, tries, 4096;"       \
      "  @patient bra AGAIN;"                                              \
      "  mov.u32 waited, %%globaltimer_lo; sub.u32 waited, waited, start;" \
      "  setp.lt.u32 patient, waited, 2000000000;"                         \
      "  @patient bra AGAIN;"                                              \
      "  st.relaxed.sys.global.u32 [%2], 1; exit;"                         \
      "DONE: }" ::"r"(barrier),                                            \
      "r"(parity), "l"(status.stalled)                                     \
      : "memory")

DEVICE void mbarrier_wait_acquire_cta(u32 barrier, u32 parity, const Status& status) {
  MBARRIER_WAIT("acquire.cta");
}

// For what another block has written to shared memory. An acquire of all memory would also empty
// L1, but CUDA 12.6 has no narrower one.
DEVICE void mbarrier_wait_acquire_cluster(u32 barrier, u32 parity, const Status& status) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  MBARRIER_WAIT("relaxed.cluster");
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
  MBARRIER_WAIT("acquire.cluster");
#endif
}

DEVICE void named_barrier_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Bulk copies. They run in the async proxy, so a fence orders them with ordinary accesses.

DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async;" ::: "memory"); }
DEVICE void fence_proxy_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void bulk_load(u32 to, const char* from, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

DEVICE void bulk_store(char* to, u32 from, u32 bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::
          "l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

// This thread's stores have left shared memory. They may not have arrived.
DEVICE void bulk_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

DEVICE void bulk_wait_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Tiles of a tensor

struct alignas(64) TensorMap {
  char opaque[128];
};

DEVICE void tma_load(u32 to, const TensorMap& map, int x, int y, int z, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier)
      : "memory");
}

// Lands at the same place, and on the same barrier, in both blocks of a cluster of two.
DEVICE void tma_load_both(u32 to, const TensorMap& map, int x, int y, int z, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier), "h"(u16(3))
      : "memory");
}

// Writes a box, or `adds` it to what is there, rounding to nearest. What hangs over the tensor's
// edges is left out. It is not read again soon, so L2 is to let it go first.
DEVICE void tma_store(const TensorMap& map, int x, int y, int z, u32 from, bool adds) {
  asm volatile(
      "{ .reg .pred adds; .reg .b64 policy; setp.ne.b32 adds, %5, 0;"
      "  createpolicy.fractional.L2::evict_first.b64 policy;"
      "  @adds cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group.L2::cache_hint"
      "    [%0, {%1, %2, %3}], [%4], policy;"
      "  @!adds cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint"
      "    [%0, {%1, %2, %3}], [%4], policy;"
      "  cp.async.bulk.commit_group; }" ::"l"(&map),
      "r"(x), "r"(y), "r"(z), "r"(from), "r"(int(adds))
      : "memory");
}

// Copies 16 bytes, or writes zeros and reads nothing.
DEVICE void cp_async_or_zero(u32 to, const char* from, bool real) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(real ? 16 : 0)
               : "memory");
}

DEVICE void cp_async_word(u32 to, const char* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Arrives once this thread's copies have landed.
DEVICE void cp_async_arrive(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void prefetch_l1(const void* line) { asm volatile("prefetch.global.L1 [%0];" ::"l"(line)); }
DEVICE void prefetch_l2(const char* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Shared memory

DEVICE Unit<16> ld_shared(u32 from) {
  Unit<16> unit;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(unit.word[0]), "=r"(unit.word[1]), "=r"(unit.word[2]), "=r"(unit.word[3])
               : "r"(from)
               : "memory");
  return unit;
}

DEVICE u32 ld_shared_word(u32 from) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

DEVICE u32 ld_shared_byte(u32 from) {
  u32 byte;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(byte) : "r"(from) : "memory");
  return byte;
}

// Stores four 8 x 8 matrices of 16-bit elements. Lane i gives the address of row i % 8 of the
// matrix i / 8.
template <bool Transposed>
DEVICE void st_matrices(u32 row, const u32* words) {
  if constexpr (Transposed) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
        "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
}

// Registers, moved between warpgroups

template <int Count>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}
