// A projection of a forward pass in which each expert has only a few picks, as in decoding.
//
// The time is then that of reading the picked experts' weights. So they go straight from memory
// into the tensor cores' registers, as the 16 rows of an instruction whose 8 columns are picks. A
// warp streams 16 rows to their end, with kDepth loads of each in flight, and waits for no other.
//
// A lane loads 16 bytes that lie side by side, and not the pairs that the instruction assigns to
// it. That only reorders the sum, since the picks' rows are loaded in the same way.
//
// No sort goes before it. Every block groups the chunk's entries of `ids` for itself, in rounds of
// one for each thread, and each round reads its experts again. Results lie in the entries' order.
#include "cuda/error_record.cuh"
#include "experts/chunk.cuh"
#include "experts/fused/activation.cuh"

constexpr bool kUp = UP;
constexpr int kThreads = THREADS, kWarps = kThreads / 32;
constexpr int kDepth = __CUDA_ARCH__ / 100 == 10 ? 6 : 8;  // there 8 would spill registers
// An expert's picks are taken in groups of this many, each of which reads the weights again.
constexpr int kGroup = 16;
// With a gate, a strip is 8 of its rows and the same 8 of up.
constexpr bool kPairs = kUp && kGated;
constexpr int kStripColumns = kPairs ? 8 : 16;

struct Args {
  Routing routing;
  Split<const char> rows;  // for Down, `own` has a row for each entry
  const char* matrices;    // [experts, outputs, k]
  const u16* bias;         // [experts, outputs], or null
  u16* out;                // [entries, n]
  int* place_of;           // [tokens + rows, top_k]: its entry or -1. Up writes it, for the sum
  u32* fault;              // null, or where Up reports a bad id. This rank then has all experts
  int n, k, layer;
  int narrow_weights;  // whether the routing's are Elements
};

DEVICE u16 bits_of(float value) {
  const float pair[] = {value, 0};
  return Element::pack(pair);
}

DEVICE float value_of(u16 bits) {
  float pair[2];
  Element::unpack(bits, pair);
  return pair[0];
}

DEVICE float weight_at(const Args& args, int row, int column) {
  if (!args.narrow_weights) return args.routing.weight_at(row, column);
  const u16* weights = reinterpret_cast<const u16*>(args.routing.weights.own);
  return value_of(weights[row * args.routing.top_k + column]);
}

struct Pick {
  int entry, row;
  float weight;
};

// Some of one expert's picks.
struct Group {
  int expert, first_pick, picks;
};

__shared__ Pick all_picks[kThreads];  // in the order of their experts
__shared__ Group groups[kThreads];

// Fills those two, alike in every block. Returns the number of groups.
DEVICE int group_picks(const Args& args, const ChunkRows& rows, int first) {
  __shared__ int ids[kThreads], leaders[kWarps];
  const Routing& routing = args.routing;
  const int own = threadIdx.x, entry = first + own, warp = warp_index();
  const int entries = min(rows.count * routing.top_k - first, kThreads);
  const int row = rows.row(entry / routing.top_k), column = entry % routing.top_k;
  const int id = ids[own] = own < entries ? routing.id_at(row, column) : -1;
  const float weight = own < entries ? weight_at(args, row, column) : 0;
  if (kUp && blockIdx.x == 0 && own < entries) {
    args.place_of[i64(row) * routing.top_k + column] = id < 0 ? -1 : entry;
  }
  __syncthreads();

  int lower = 0, before = 0, same = 0;
#pragma unroll 8
  for (int other = 0; other < (id < 0 ? 0 : entries); ++other) {
    lower += u32(ids[other]) < u32(id);
    before += ids[other] == id && other < own;
    same += ids[other] == id;
  }
  if (id >= 0) all_picks[lower + before] = {entry, row, weight};
  const bool leads = id >= 0 && before % kGroup == 0;
  const u32 leading = __ballot_sync(kAllLanes, leads);
  if (lane_index() == 0) leaders[warp] = __popc(leading);
  __syncthreads();

  const int found = lane_index() < kWarps ? leaders[lane_index()] : 0;
  const int earlier = __reduce_add_sync(kAllLanes, lane_index() < warp ? found : 0);
  if (leads) {
    groups[earlier + __popc(leading & lanes_below())] = {id, lower + before,
                                                         min(kGroup, same - before)};
  }
  __syncthreads();
  return __reduce_add_sync(kAllLanes, found);
}

// One warp's piece of work.
struct Strip {
  const Group& group;  // a copy would take registers that the loads need
  int column;

  // The upper (0) or the lower (1) of this lane's two rows, among the expert's outputs.
  DEVICE int output(const Args& args, int lower) const {
    const int own = column + lane_index() / 4;
    if constexpr (kPairs) return kInterleaved ? 2 * own + lower : own + lower * args.n;
    return min(own + 8 * lower, args.n - 1);
  }

  DEVICE u32 among_all(const Args& args, int lower) const {
    return group.expert * (kPairs ? 2 : 1) * args.n + output(args, lower);
  }
};

// Four lanes read half a line at a time, so L2 is asked for more.
DEVICE Unit<16> ld_weights(const char* from) {
  Unit<16> unit;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(unit.word[0]), "=r"(unit.word[1]), "=r"(unit.word[2]), "=r"(unit.word[3])
               : "l"(from));
  return unit;
}

// Through L1, since a block's warps mostly have the same picks.
DEVICE Unit<16> ld_pick(const char* from) {
  Unit<16> unit;
  asm volatile("ld.global.ca.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(unit.word[0]), "=r"(unit.word[1]), "=r"(unit.word[2]), "=r"(unit.word[3])
               : "l"(from));
  return unit;
}

// clang-format off
#define PTX_TYPES_BF16 ".bf16.bf16"
#define PTX_TYPES_F16 ".f16.f16"
#define PASTE(a, b) a##b
#define PTX_TYPES(element) PASTE(PTX_TYPES_, element)
// clang-format on

// Lane l gets the upper row's sums for the picks 2 (l % 4) and the next, and then the lower row's.
DEVICE void multiply(float (&sums)[4], const Unit<16>& upper, const Unit<16>& lower,
                     const Unit<16>& pick) {
#pragma unroll
  for (int w = 0; w < 4; w += 2) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32" PTX_TYPES(ELEMENT) ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper.word[w]), "r"(lower.word[w]), "r"(upper.word[w + 1]), "r"(lower.word[w + 1]),
          "r"(pick.word[w]), "r"(pick.word[w + 1]));
  }
}

// It rounds where the tiles' epilogues do.
DEVICE void write(const Args& args, const Strip& strip, const Pick& pick, float upper,
                  float lower) {
  const float weight = pick.weight;
  float values[] = {value_of(bits_of(upper)), value_of(bits_of(lower))};
#pragma unroll
  for (int i = 0; i < 2 && args.bias != nullptr; ++i) {
    const float bias = value_of(args.bias[strip.among_all(args, i)]);
    values[i] = value_of(bits_of(values[i] + bias * (kUp ? 1 : weight)));
  }
  const int column = strip.column + lane_index() / 4;
  u16* to = args.out + i64(pick.entry) * args.n + column;
#pragma unroll
  for (int i = 0; i < (kPairs ? 1 : 2); ++i) {
    const float result = kUp ? activate(values[i], values[1], weight) : values[i];
    if (column + 8 * i < args.n) to[8 * i] = bits_of(result);
  }
}

// For up to `Octets` times 8 picks. Lanes beyond the last pick take that one again.
template <int Octets>
DEVICE void run(const Args& args, const Strip& strip) {
  constexpr int kSteps = kDepth / Octets, kStepBytes = 64;
  const int row_bytes = 2 * args.k, own = lane_index() % 4 * 16;
  const char *weights[2], *picks[Octets];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    weights[i] = row_address(args.matrices + own, strip.among_all(args, i), row_bytes);
  }
#pragma unroll
  for (int o = 0; o < Octets; ++o) {
    const Pick& pick =
        all_picks[strip.group.first_pick + min(8 * o + lane_index() / 4, strip.group.picks - 1)];
    picks[o] = own + (kUp ? args.rows.at(pick.row, args.routing.chunk.tokens, row_bytes)
                          : row_address(args.rows.own, pick.entry, row_bytes));
  }

  float sums[Octets][4] = {};
  int at = 0;
#pragma unroll 1
  for (; at + kSteps * kStepBytes <= row_bytes; at += kSteps * kStepBytes) {
    Unit<16> upper[kSteps], lower[kSteps], theirs[Octets][kSteps];
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      upper[s] = ld_weights(weights[0] + at + s * kStepBytes);
      lower[s] = ld_weights(weights[1] + at + s * kStepBytes);
    }
#pragma unroll
    for (int i = 0; i < Octets * kSteps; ++i) {
      theirs[i % Octets][i / Octets] = ld_pick(picks[i % Octets] + at + i / Octets * kStepBytes);
    }
    __syncwarp();  // or the assembler would put loads off until they are needed
#pragma unroll
    for (int i = 0; i < Octets * kSteps; ++i) {
      const int o = i % Octets, s = i / Octets;
      multiply(sums[o], upper[s], lower[s], theirs[o][s]);
    }
  }
#pragma unroll 1
  for (; at < row_bytes; at += kStepBytes) {
    Unit<16> upper = {}, lower = {}, theirs[Octets] = {};
    if (at + own < row_bytes) {
      upper = ld_weights(weights[0] + at), lower = ld_weights(weights[1] + at);
#pragma unroll
      for (int o = 0; o < Octets; ++o) theirs[o] = ld_pick(picks[o] + at);
    }
    __syncwarp();
#pragma unroll
    for (int o = 0; o < Octets; ++o) multiply(sums[o], upper, lower, theirs[o]);
  }

#pragma unroll
  for (int i = 0; i < 2 * Octets; ++i) {
    const int pick = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
    if (pick < strip.group.picks) {
      write(args, strip, all_picks[strip.group.first_pick + pick], sums[i / 2][i % 2],
            sums[i / 2][2 + i % 2]);
    }
  }
  __syncwarp();
}

// Run by one warp.
DEVICE void check_ids(const Args& args) {
  const Routing& routing = args.routing;
  i64 bad = 0;
  for (int entry = lane_index(); entry < routing.chunk.tokens * routing.top_k; entry += 32) {
    if (const i64 id = routing.own_ids[entry]; id < -1 || id >= routing.experts) bad = id;
  }
  if (lane_index() == __ffs(__ballot_sync(kAllLanes, bad != 0)) - 1) {
    ErrorRecord{args.fault}.report(kBadId, args.layer, 0, bad, routing.experts);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    gemv(const __grid_constant__ Args args, const Status status) {
  status.mark_sm();
  const ChunkRows rows(args.routing.chunk);
  const int across = ceil_div(args.n, kStripColumns);
  for (int first = 0; first < rows.count * args.routing.top_k; first += kThreads) {
    // Each block takes a run of the strips.
    const i64 strips = i64(group_picks(args, rows, first)) * across;
    const int end = strips * (blockIdx.x + 1) / gridDim.x;
    for (int number = strips * blockIdx.x / gridDim.x + warp_index(); number < end;
         number += kWarps) {
      const Strip strip = {groups[number / across], number % across * kStripColumns};
      strip.group.picks > 8 ? run<2>(args, strip) : run<1>(args, strip);
    }
  }
  // With the fewest tokens, this warp has had no strip.
  if (kUp && args.fault != nullptr && blockIdx.x == 0 && warp_index() == kWarps - 1)
    check_ids(args);
}
