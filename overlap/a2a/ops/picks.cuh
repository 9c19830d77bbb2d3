// A call's picks, as count.cu and place.cu walk them. counts.py describes the records of counts.
//
// Each piece of the tokens has `blocks_each` blocks, and each warp takes a run of its block's
// tokens. Both kernels cut them alike, so a token's row follows from prefix sums in token order.
#pragma once

#include "a2a/ops/route.cuh"

constexpr int kWarps = 8, kMaxPieces = 64;

enum Column { kRows, kPicks, kBad, kColumns };

struct Picks {
  const i64* ids;  // [tokens, top_k]
  int top_k, experts, ranks;
  int origin;  // the target of the first record
  int width;   // of a record: kColumns, or with each of the target's experts more
  int pieces, blocks_each;
  int bounds[kMaxPieces + 1];  // each piece's first token

  DEVICE int piece() const { return blockIdx.x / blocks_each; }
  DEVICE int record_of(int target) const { return (target - origin + ranks) % ranks; }

  // The ranks from `base` to `base` + 31 that a token goes to, as bits. `see(id)` gets the picks
  // of those ranks, and in each call those that are no expert's.
  template <class See>
  DEVICE u32 ranks_of(int token, int base, See see) const {
    const u32 experts_per_rank = experts / ranks;
    u32 bits = 0;
#pragma unroll 8
    for (int pick = 0; pick < top_k; ++pick) {
      const i64 id = ids[i64(token) * top_k + pick];
      const bool real = id >= 0 && id < experts;
      const u32 bit = u32(id) / experts_per_rank - base;
      if (real && bit < 32) bits |= 1u << bit;
      if (!real || bit < 32) see(id);
    }
    return bits;
  }

  // Walks a warp's tokens. `next` holds the next free row at each rank, and is moved on. Each of a
  // token's ranks is passed to `route(token, number, rank, row)`, and then their count to `end`.
  template <class See, class OnRoute, class OnEnd>
  DEVICE void walk(int* next, See see, OnRoute route, OnEnd end) const {
    const int first = bounds[piece()], last = bounds[piece() + 1];
    const int run = ceil_div(last - first, blocks_each * kWarps * 32) * 32;
    const int begin = first + (blockIdx.x % blocks_each * kWarps + warp_index()) * run;
    for (int start = begin; start < min(begin + run, last); start += 32) {
      const int token = start + lane_index();
      int used = 0;
      for (int base = 0; base < ranks; base += 32) {
        const u32 bits = token < last ? ranks_of(token, base, see) : 0;
        const bool keeps_rank = base + lane_index() < ranks;
        int row = keeps_rank ? next[base + lane_index()] : 0;
        for (int bit = 0; bit < min(32, ranks - base); ++bit) {
          const u32 senders = __ballot_sync(kAllLanes, bits >> bit & 1);
          const int mine = __shfl_sync(kAllLanes, row, bit) + __popc(senders & lanes_below());
          if (bits >> bit & 1) route(token, used++, base + bit, mine);
          if (lane_index() == bit) row += __popc(senders);
        }
        if (keeps_rank) next[base + lane_index()] = row;
      }
      if (token < last) end(token, used);
    }
  }

  // Adds the rows of a warp's tokens to `rows`.
  template <class See>
  DEVICE void count(int* rows, See see) const {
    walk(rows, see, [](int, int, int, int) {}, [](int, int) {});
  }
};
