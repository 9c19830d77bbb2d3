// Counts the rows and the picks that each piece of a call's tokens has for each rank.
//
// Each block leaves its own counts in `tallies`, and the last one adds them up. The handshake then
// publishes the counts, which may lie in memory that other ranks and the host read. If a piece has
// only one block, there is nothing to add up, and no handshake is needed.
#include "cuda/error_record.cuh"
#include "a2a/ops/handshake.cuh"
#include "a2a/ops/picks.cuh"

struct Args {
  Handshake handshake;
  ErrorRecord errors;
  Picks picks;
  i64* tallies;  // [ranks, blocks, width]; null if each piece has one block
  i64* counts;   // [ranks, pieces, width], or null
  u32* stamped;  // null, or where `stamp` goes once the counts are complete
  u32 stamp;
  int layer, rank, padding;
};

DEVICE void add_tallies(const Args& args) {
  constexpr int kDepth = __CUDA_ARCH__ == 1000 ? 4 : 8;  // there 8 would spill registers
  const Picks& picks = args.picks;
  for (int i = threadIdx.x; i < picks.ranks * picks.pieces * picks.width; i += blockDim.x) {
    const int column = i % picks.width;
    const i64* tally = args.tallies + i64(i / picks.width) * picks.blocks_each * picks.width;
    i64 total = 0;
#pragma unroll kDepth
    for (int block = 0; block < picks.blocks_each; ++block) {
      const i64 value = __ldcg(tally + block * picks.width + column);
      total = column == kBad && total != 0 ? total : total + value;
    }
    args.counts[i] = total;
  }
}

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    count(const __grid_constant__ Args args, const Status status) {
  extern __shared__ int picked[];  // [experts], then the rows, [warps, ranks]
  __shared__ i64 bad_id;
  const Picks& picks = args.picks;
  int* rows = picked + picks.experts;
  status.mark_sm();
  for (int i = threadIdx.x; i < picks.experts + kWarps * picks.ranks; i += blockDim.x) {
    picked[i] = 0;
  }
  if (threadIdx.x == 0) bad_id = 0;
  __syncthreads();

  picks.count(rows + warp_index() * picks.ranks, [&](i64 id) {
    if (id >= 0 && id < picks.experts) {
      atomicAdd(&picked[id], 1);
    } else if (id != -1) {
      atomicExch(reinterpret_cast<u64*>(&bad_id), id);
    }
  });
  __syncthreads();

  const int local = picks.experts / picks.ranks;
  i64* records = args.tallies ? args.tallies : args.counts;
  for (int i = threadIdx.x; records && i < picks.ranks * picks.width; i += blockDim.x) {
    const int rank = i / picks.width, column = i % picks.width;
    i64 value = column == kBad ? bad_id : 0;
    for (int w = 0; column == kRows && w < kWarps; ++w) value += rows[w * picks.ranks + rank];
    for (int e = 0; column == kPicks && e < local; ++e) value += picked[rank * local + e];
    if (column >= kColumns) value = picked[rank * local + column - kColumns];
    records[(i64(picks.record_of(rank)) * gridDim.x + blockIdx.x) * picks.width + column] = value;
  }
  if (threadIdx.x == 0 && bad_id != 0 && args.errors.fields != nullptr) {
    args.errors.report(kBadId, args.layer, args.rank, bad_id, picks.experts);
  }

  args.handshake.release([&] {
    if (args.tallies != nullptr) add_tallies(args);
    __syncthreads();
    if (threadIdx.x == 0 && args.stamped != nullptr) st_release_sys(args.stamped, args.stamp);
  });
}
